"""Pooling and upsampling."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastbp.checks import flag, one_of, per_axis
from fastbp.geometry import Padding, Sizes, Sliding
from fastbp.kernels.im2row import Axis
from fastbp.layers.base import Layer, Shape, Site, Traced
from fastbp.passes import pooling
from fastbp.passes.resampling import AxisWeights, resample
from fastbp.runtime.symbols import Tensor


@dataclass(frozen=True)
class _Pool(Layer):
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Padding = 0

    axes: ClassVar[int] = 2

    def _slide(self, dilation: Sizes, ceil_mode: bool) -> None:
        stride = self.kernel_size if self.stride is None else self.stride
        sliding = Sliding.of(self.axes, self.kernel_size, stride, self.padding, dilation, flag(ceil_mode, "ceil_mode"))
        self._settle(_sliding=sliding.check_pooling())

    @property
    def sliding(self) -> Sliding:
        return vars(self)["_sliding"]

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        return self.sliding.output_shape(shape, shape[-1])


@dataclass(frozen=True)
class MaxPool2d(_Pool):
    """(H, W, C) → (OH, OW, C): the largest value in each window. Padding never wins."""

    dilation: Sizes = 1
    ceil_mode: bool = False

    applies_activation = True

    def __post_init__(self) -> None:
        self._slide(self.dilation, self.ceil_mode)

    def forward(self, site: Site, x: Tensor) -> Traced:
        window, winners = self.sliding.window(x.shape), site.plan.tensor(self.output_shape(x.shape))
        y = pooling.max_pool(site.plan, x, window, winners if site.training else None, site.activation)
        return Traced(y, lambda delta, _: pooling.max_pool_backward(site.plan, delta, winners, window))


class MaxPool1d(MaxPool2d):
    """(L, C) → (OL, C)"""

    axes = 1


class _Resampling(Layer):
    """A layer that is one fixed matrix along each axis. Its backward is their transposes."""

    def weights(self, shape: Shape) -> list[AxisWeights]:
        """For one or two axes."""
        raise NotImplementedError

    def forward(self, site: Site, x: Tensor) -> Traced:
        y, across = [_mean(1), *self.weights(x.shape)][-2:]

        def backward(delta: Tensor, _: object) -> Tensor:
            return resample(site.plan, delta, y.transposed(), across.transposed())

        return Traced(resample(site.plan, x, y, across), backward)


def _mean(size: int) -> AxisWeights:
    return AxisWeights(size, 1, np.zeros(size, np.int64), np.arange(size), np.full(size, 1 / size))


@dataclass(frozen=True)
class AvgPool2d(_Pool, _Resampling):
    """(H, W, C) → (OH, OW, C): the mean of each window. Padding counts as zeros, unless it is "same"."""

    ceil_mode: bool = False
    count_include_pad: bool = True

    def __post_init__(self) -> None:
        flag(self.count_include_pad, "count_include_pad")
        self._slide(1, self.ceil_mode)

    def weights(self, shape: Shape) -> list[AxisWeights]:
        axes: tuple[Axis, ...] = self.sliding.window(shape)[2 - self.axes : 2]  # type: ignore[assignment]
        return [self._along(axis, self.sliding.pair(index, axis.size)[1]) for index, axis in enumerate(axes)]

    def _along(self, axis: Axis, after: int) -> AxisWeights:
        positions = np.arange(axis.out)[:, None] * axis.stride + np.arange(axis.kernel) - axis.before
        inside = (positions >= 0) & (positions < axis.size)
        counted = positions < axis.size + after if self.count_include_pad and self.padding != "same" else inside
        outputs = np.nonzero(inside)[0]
        return AxisWeights(axis.size, axis.out, outputs, positions[inside], 1 / counted.sum(axis=1)[outputs])


def average_corrections(layer: AvgPool2d, shape: Shape) -> np.ndarray:
    """For each output position, the factor from a mean over the whole zero-padded window to this layer's mean."""
    factors = np.ones(())
    for along, kernel in zip(layer.weights(shape), layer.sliding.kernel, strict=True):
        factors = np.multiply.outer(factors, kernel * along.weights[np.searchsorted(along.outputs, range(along.out))])
    return factors


class AvgPool1d(AvgPool2d):
    """(L, C) → (OL, C)"""

    axes = 1


@dataclass(frozen=True)
class GlobalAvgPool(_Resampling):
    """(…, C) → (C,): the mean over all other axes."""

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        if len(shape) < 2:
            raise ValueError(f"expected samples with an axis before the channels, got {shape}")
        return shape[-1:]

    def weights(self, shape: Shape) -> list[AxisWeights]:
        # Any two factors will do, and two short sums round less than one long one.
        pixels = math.prod(shape[:-1])
        lines = next(n for n in range(math.isqrt(pixels), 0, -1) if pixels % n == 0)
        return [_mean(lines), _mean(pixels // lines)]


@dataclass(frozen=True)
class Upsample(_Resampling):
    """(H, W, C) or (L, C), enlarged by whole factors: "nearest" repeats, "bilinear" or "linear" interpolates."""

    scale_factor: Sizes
    mode: str = "nearest"

    def __post_init__(self) -> None:
        one_of(self.mode, "mode", ("nearest", "linear", "bilinear"))
        if isinstance(self.scale_factor, float) and self.scale_factor % 1 == 0:
            self._settle(scale_factor=int(self.scale_factor))
        per_axis(self.scale_factor, "scale_factor", len(np.atleast_1d(self.scale_factor)))

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        if len(shape) not in (2, 3):
            raise ValueError(f"expected samples of shape (height, width, channels) or (length, channels), got {shape}")
        factors = per_axis(self.scale_factor, "scale_factor", len(shape) - 1)
        return *(size * factor for size, factor in zip(shape, factors, strict=False)), shape[-1]

    def weights(self, shape: Shape) -> list[AxisWeights]:
        return [self._along(*sizes) for sizes in zip(shape[:-1], self.output_shape(shape), strict=False)]

    def _along(self, size: int, out: int) -> AxisWeights:
        outputs = np.arange(out)
        if self.mode == "nearest":
            return AxisWeights(size, out, outputs, outputs * size // out, np.ones(out))
        below, fraction = np.divmod(np.maximum((outputs + 0.5) * size / out - 0.5, 0), 1)
        inputs = np.minimum(np.concatenate([below, below + 1]), size - 1).astype(np.int64)
        return AxisWeights(size, out, np.tile(outputs, 2), inputs, np.concatenate([1 - fraction, fraction]))
