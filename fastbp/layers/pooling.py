"""Pooling and upsampling."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastbp.graph.geometry import Padding, Sizes, Sliding
from fastbp.graph.ops.windows import AveragePool, Enlarge, MaxPool
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.layers.base import Layer, Scope
from fastbp.support.checks import flag, one_of, per_axis


@dataclass(frozen=True)
class _Pool(Layer):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Padding = 0

    axes: ClassVar[int] = 2

    def sliding_with(self, dilation: Sizes, ceil_mode: bool) -> Sliding:
        stride = self.kernel_size if self.stride is None else self.stride
        sliding = Sliding.of(self.axes, self.kernel_size, stride, self.padding, dilation, flag(ceil_mode, "ceil_mode"))
        return sliding.check_pooling()


@dataclass(frozen=True)
class MaxPool2d(_Pool):
    """(H, W, C) → (OH, OW, C): the largest value in each window. Padding never wins."""

    dilation: Sizes = 1
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        self.sliding_with(self.dilation, self.ceil_mode)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return emit(MaxPool(self.sliding_with(self.dilation, self.ceil_mode)), x)


class MaxPool1d(MaxPool2d):
    """(L, C) → (OL, C)"""

    axes = 1


@dataclass(frozen=True)
class AvgPool2d(_Pool):
    """(H, W, C) → (OH, OW, C): the mean of each window. Padding counts as zeros, unless it is "same"."""

    ceil_mode: bool = False
    count_include_pad: bool = True

    def __post_init__(self) -> None:
        flag(self.count_include_pad, "count_include_pad")
        self.sliding_with(1, self.ceil_mode)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        counts_padding = bool(self.count_include_pad) and self.padding != "same"
        return emit(AveragePool(self.sliding_with(1, self.ceil_mode), counts_padding), x)


class AvgPool1d(AvgPool2d):
    """(L, C) → (OL, C)"""

    axes = 1


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """(…, C) → (C,): the mean over all other axes."""

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        if x.ndim < 3:
            raise ValueError(f"expected samples with an axis before the channels, got {x.value.shape}")
        return x.mean(tuple(range(1, x.ndim - 1)))


@dataclass(frozen=True)
class Upsample(Layer):
    """(H, W, C) or (L, C), enlarged by whole factors: "nearest" repeats, "bilinear" or "linear" interpolates."""

    scale_factor: Sizes
    mode: str = "nearest"

    def __post_init__(self) -> None:
        one_of(self.mode, "mode", ("nearest", "linear", "bilinear"))
        if isinstance(self.scale_factor, float) and self.scale_factor % 1 == 0:
            self._settle(scale_factor=int(self.scale_factor))
        per_axis(self.scale_factor, "scale_factor", len(np.atleast_1d(self.scale_factor)))

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        shape = x.value.shape
        if len(shape) not in (2, 3):
            raise ValueError(f"expected samples of shape (height, width, channels) or (length, channels), got {shape}")
        return emit(Enlarge(per_axis(self.scale_factor, "scale_factor", len(shape) - 1), self.mode == "nearest"), x)
