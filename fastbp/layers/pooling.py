"""Pooling and resizing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastbp.graph.geometry import Padding, Sizes, Sliding
from fastbp.graph.ops.windows import AveragePool, Enlarge, MaxPool, Refit
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.layers.base import Layer, Scope, check_positions
from fastbp.support.checks import flag, one_of, per_axis, whole_number

MODES = "nearest", "linear", "bilinear", "trilinear"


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
    """(H, W, C) → (OH, OW, C): the largest value in each window. Padding never wins.

    Sizes are as in `Conv2d`, and the stride is the kernel's size by default. With `ceil_mode`, a last window may
    overhang.
    """

    dilation: Sizes = 1
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        self.sliding_with(self.dilation, self.ceil_mode)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return emit(MaxPool(self.sliding_with(self.dilation, self.ceil_mode)), x)


class MaxPool1d(MaxPool2d):
    """(L, C) → (OL, C), as `MaxPool2d`."""

    axes = 1


class MaxPool3d(MaxPool2d):
    """(D, H, W, C) → (OD, OH, OW, C), as `MaxPool2d`."""

    axes = 3


@dataclass(frozen=True)
class AvgPool2d(_Pool):
    """(H, W, C) → (OH, OW, C): the mean of each window, with the arguments of `MaxPool2d`.

    Padding counts as zeros if `count_include_pad`, unless it is "same".
    """

    ceil_mode: bool = False
    count_include_pad: bool = True

    def __post_init__(self) -> None:
        flag(self.count_include_pad, "count_include_pad")
        self.sliding_with(1, self.ceil_mode)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        counts_padding = bool(self.count_include_pad) and self.padding != "same"
        return emit(AveragePool(self.sliding_with(1, self.ceil_mode), counts_padding), x)


class AvgPool1d(AvgPool2d):
    """(L, C) → (OL, C), as `AvgPool2d`."""

    axes = 1


class AvgPool3d(AvgPool2d):
    """(D, H, W, C) → (OD, OH, OW, C), as `AvgPool2d`."""

    axes = 3


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """(…, C) → (C,): the mean over all other axes."""

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        check_positions(x)
        return x.mean(tuple(range(1, x.ndim - 1)))


@dataclass(frozen=True)
class GlobalMaxPool(Layer):
    """(…, C) → (C,): the largest value over all other axes. The first of equals gets the gradient."""

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        check_positions(x)
        *sizes, channels = x.value.shape
        if None in x.value.shape:  # this graph only tells shapes and is exported
            return x.max(tuple(range(1, x.ndim - 1)))
        window = MaxPool(Sliding.of(1, math.prod(sizes), 1, 0, 1))
        return emit(window, x.reshape(-1, math.prod(sizes), channels)).reshape(-1, channels)


def _new_sizes(given: Any, name: str, axes: int | None = None) -> tuple[int | None, ...]:
    """One for each axis, where None keeps a size."""
    sizes = given if isinstance(given, tuple | list) else [whole_number(given, name)] * (axes or 1)
    per_axis([1 if size is None else size for size in sizes], name, axes or len(sizes))
    return tuple(size and int(size) for size in sizes)


@dataclass(frozen=True)
class AdaptiveAvgPool(Layer):
    """(…, C) → (*output_size, C): means over windows that cover an input of any size. None keeps an axis's size."""

    output_size: int | Sequence[int | None]

    def __post_init__(self) -> None:
        _new_sizes(self.output_size, "output_size")

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        check_positions(x)
        return emit(Refit(_new_sizes(self.output_size, "output_size", x.ndim - 2), "average"), x)


@dataclass(frozen=True)
class Upsample(Layer):
    """(…, C), enlarged by whole factors, one for all axes or for each.

    The mode "nearest" repeats; "linear", "bilinear" and "trilinear" all interpolate.
    """

    scale_factor: Sizes
    mode: str = "nearest"

    def __post_init__(self) -> None:
        one_of(self.mode, "mode", MODES)
        if isinstance(self.scale_factor, float) and self.scale_factor % 1 == 0:
            self._settle(scale_factor=int(self.scale_factor))
        per_axis(self.scale_factor, "scale_factor", len(np.atleast_1d(self.scale_factor)))

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        check_positions(x)
        return emit(Enlarge(per_axis(self.scale_factor, "scale_factor", x.ndim - 2), self.mode == "nearest"), x)


@dataclass(frozen=True)
class Resize(Layer):
    """(…, C) → (*size, C), larger or smaller, in the modes of `Upsample` and without smoothing. None keeps a size.

    With `align_corners`, interpolation maps the centres of the corner cells onto one another, and not their edges.
    """

    size: int | Sequence[int | None]
    mode: str = "nearest"
    align_corners: bool = False

    def __post_init__(self) -> None:
        _new_sizes(self.size, "size")
        one_of(self.mode, "mode", MODES)
        if flag(self.align_corners, "align_corners") and self.mode == "nearest":
            raise ValueError('align_corners needs a mode that interpolates, such as "bilinear"')

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        check_positions(x)
        method = "corners" if self.align_corners else "nearest" if self.mode == "nearest" else "linear"
        return emit(Refit(_new_sizes(self.size, "size", x.ndim - 2), method), x)
