"""Operators that standardise."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fastbp.layers.activations import LogSoftmax, Softmax
from fastbp.layers.base import Layer
from fastbp.layers.normalisation import BatchNorm, GroupNorm, LayerNorm
from fastbp.torch.held import Held, combine, require
from fastbp.torch.rules.table import READER, RULES, calling, rule


class _RunningBatchNorm(BatchNorm):
    """A batch norm in evaluation mode, whose scale and shift may still learn."""

    uses_batch = False


def _affine(size: int, weight: Held | None, bias: Held | None) -> dict[str, Any]:
    """Both or neither."""
    if weight is None and bias is None:
        return {}
    given = {"weight": weight or Held.filled([size], 1), "bias": bias or Held.filled([size], 0)}
    return {key: array.reshaped([size]) for key, array in given.items()}


def _with_fixed_statistics(x: Held, eps: float, arrays: dict[str, Held]) -> Held:
    """A network has no layer that always uses its running statistics."""

    def standardise(x: Any, mean: Any, variance: Any, weight: Any = 1, bias: Any = 0) -> Any:
        return (x - mean) * (weight / np.sqrt(variance + eps)) + bias

    return combine(standardise, x, *(each.reshaped([x.shape[1], *[1] * (x.ndim - 2)]) for each in arrays.values()))


@rule("native_batch_norm")
def batch_norm(
    x: Held, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Held:
    channels, reader = x.shape[1], READER.get()
    require(math.prod(x.shape) > channels or not training, "it has one value for each channel")
    if mean is None or variance is None:
        require(mean is variance and not reader.keeps_layers, "it keeps no running statistics")
        mean, variance = Held.filled([channels], 0), Held.filled([channels], 1)
    elif training:
        reader.will_write(*reader.arguments[3:5])
    affine = _affine(channels, weight, bias)
    arrays = {"running_mean": mean, "running_var": variance, **affine}
    if reader.keeps_layers and not training:
        return _with_fixed_statistics(x, eps, arrays)
    kind = BatchNorm if training else _RunningBatchNorm
    layer = kind.from_settings({"eps": eps, "momentum": momentum, "affine": bool(affine)})
    return x.on_rows(1, calling(layer, **arrays))


@rule("native_layer_norm")
def layer_norm(x: Held, shape: Sequence[int], weight: Held | None, bias: Held | None, eps: float) -> Held:
    size = math.prod(shape)
    affine = _affine(size, weight, bias)
    layer = LayerNorm.from_settings({"eps": eps, "elementwise_affine": bool(affine)})
    return x.reshaped((*x.shape[: -len(shape)], size)).on_rows(-1, calling(layer, **affine)).reshaped(x.shape)


@rule("native_group_norm")
def group_norm(x: Held, weight: Any, bias: Any, _: int, channels: int, __: int, groups: int, eps: float) -> Held:
    affine = _affine(channels, weight, bias)
    layer = GroupNorm.from_settings({"num_groups": groups, "eps": eps, "affine": bool(affine)})
    return x.on_images(calling(layer, **affine))


def _along(layer: Layer, x: Held, dim: int, widens: bool) -> Held:
    return x.on_rows(dim, calling(layer))


RULES.update(_softmax=partial(_along, Softmax()), _log_softmax=partial(_along, LogSoftmax()))
