"""Dropout and stochastic depth. PyTorch writes both as a random mask, which is scaled and then multiplied in."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastbp.graph.values import Shape
from fastbp.layers.randomness import ChannelDropout, Dropout, DropPath
from fastbp.torch.held import Held, combine, require
from fastbp.torch.rules.arithmetic import times
from fastbp.torch.rules.table import READER, calling, rule

ONLY_AS_MASK = "its random numbers serve as more than one dropout mask"


@dataclass
class Mask:
    """Each element is 1 with the probability `keep`."""

    shape: Shape
    keep: float
    dropped: Held | None = None  # the result of its layer, once it has been used


@dataclass
class Draw:
    mask: Mask
    factor: float = 1.0


@rule("bernoulli")
def bernoulli(like: Held, keep: float, generator: Any = None) -> Draw:
    require(isinstance(keep, float) and generator is None, "it has its own generator, or a tensor of probabilities")
    READER.get().masks.append(mask := Mask(like.shape, keep))
    return Draw(mask)


def _drop(x: Held, draw: Draw) -> Held:
    mask, p = draw.mask, round(1 - draw.mask.keep, 14)
    require(mask.dropped is None and len(mask.shape) == x.ndim, ONLY_AS_MASK)
    if mask.shape == x.shape:
        mask.dropped = combine(calling(Dropout(p)), x.whole())
    elif mask.shape == (x.shape[0], *[1] * (x.ndim - 1)):
        require(not x.batch_dim and x.sizes[0] == 1, "its first axis is not the batch")
        mask.dropped = combine(calling(DropPath(p)), x)
    else:
        require(mask.shape == (*x.shape[:2], *[1] * (x.ndim - 2)), "its mask is not by elements, channels or samples")
        mask.dropped = x.on_images(calling(ChannelDropout(p)))
    factor = draw.factor * mask.keep  # the layer has divided by that
    return mask.dropped if math.isclose(factor, 1, rel_tol=1e-13) else times(mask.dropped, factor)


def _multiply(first: Any, second: Any) -> Held | Draw:
    draw, other = (first, second) if isinstance(first, Draw) else (second, first)
    require(not isinstance(other, Draw), ONLY_AS_MASK)
    return _drop(other, draw) if isinstance(other, Held) else Draw(draw.mask, draw.factor * other)


def _divide(draw: Any, divisor: Any) -> Held | Draw:
    require(isinstance(divisor, int | float) and divisor, ONLY_AS_MASK)
    return _multiply(draw, 1 / divisor)


def rule_for(name: str) -> Callable[..., Any]:
    """For an operator that is given a `Draw`."""
    require(name in ("mul", "div"), ONLY_AS_MASK)
    return _multiply if name == "mul" else _divide
