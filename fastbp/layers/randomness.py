"""Layers that are random in training, and do nothing in inference."""

from dataclasses import dataclass

import numpy as np

from fastbp.graph.geometry import Sizes
from fastbp.graph.ops.randomness import Drop, DropTogether, Jitter
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.layers.base import Layer, Scope, check_positions
from fastbp.support.checks import per_axis, real_number, whole_number

SMALL_PADDING = 8  # which nobody means as the size of a crop


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each element with probability p and scales the others by 1 / (1 − p)."""

    p: float = 0.5

    def __post_init__(self) -> None:
        self._settle(p=real_number(self.p, "p", 0, 1))

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return emit(Drop(self.p), x)


class ChannelDropout(Dropout):
    """(…, C): in training, zeroes each sample's channels with probability p, and scales the others by 1 / (1 − p)."""

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return emit(DropTogether(self.p, tuple(range(x.ndim - 2))), x)


class DropPath(Dropout):
    """In training, zeroes each whole sample with probability p, and scales the others by 1 / (1 − p).

    At the end of a residual branch, that is stochastic depth.
    """

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return emit(DropTogether(self.p, tuple(range(x.ndim - 1))), x)


@dataclass(frozen=True)
class RandomFlip(Layer):
    """(…, C): in training, reverses each sample along `axis` with probability ½. It does not move the targets.

    Axes count as in `np.flip` of the batch: for images of (n, H, W, C), 2 or −2 mirrors left and right.
    """

    axis: int = -2

    def __post_init__(self) -> None:
        self._settle(axis=whole_number(self.axis, "axis", -8, 8))

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        check_positions(x)
        axis = self.axis + x.ndim * (self.axis < 0)
        if not 0 < axis < x.ndim - 1:
            raise ValueError(
                f"axis must lie between the batch's, 0, and the channels', {x.ndim - 1}, for {x.value}, got {self.axis}"
            )
        return emit(Jitter(axis - 1, flips=True), x)


@dataclass(frozen=True)
class RandomCrop(Layer):
    """(…, C): in training, pads each sample with zeros and crops it to its size again, at a random place.

    `padding` is the number of cells on either side, for all axes or for each. It does not move the targets.
    """

    padding: Sizes

    def __post_init__(self) -> None:
        per_axis(self.padding, "padding", len(np.atleast_1d(self.padding)), least=0)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        check_positions(x)
        for axis, reach in enumerate(per_axis(self.padding, "padding", x.ndim - 2, least=0)):
            size = x.value.shape[axis]
            if size and reach > max(size / 2, SMALL_PADDING):
                raise ValueError(
                    f"a padding of {reach} would crop most of {size} cells away. RandomCrop keeps the size, and takes"
                    " only the padding: for torchvision's RandomCrop(32, padding=4), write RandomCrop(4)"
                )
            x = emit(Jitter(axis, reach=reach), x)
        return x
