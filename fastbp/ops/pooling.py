"""Max-pooling on plain arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastbp.geometry import Padding, Sizes, Sliding
from fastbp.kernels.im2row import Window
from fastbp.ops.arrays import Shape, expect_shape, operands
from fastbp.ops.layouts import Layout
from fastbp.ops.operation import ELEMENT_WORK, Operation, planned, remembered
from fastbp.passes import pooling
from fastbp.passes.reductions import LINE
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference


class _MaxPool:
    def __init__(self, x: Shape, channels_first: bool, kernel_size: Any, stride: Any, *sizes: Any) -> None:
        height, width, channels = Layout(channels_first).sample_shape(x, "x")
        self.layout = Layout(channels_first or channels == 1)
        # All planes are pooled alike, so those of several samples can fill the vectors together.
        wanted = math.ceil(LINE / channels) if self.layout.channels_first else 1
        joined = max(count for count in range(1, wanted + 1) if x[0] % count == 0)
        self.batch, self.sample = x[0] // joined, (height, width, joined * channels)
        sliding = Sliding.of(2, kernel_size, kernel_size if stride is None else stride, *sizes)
        self.window: Window = sliding.check_pooling().window(self.sample)
        self.pooled = self.window.y.out, self.window.x.out, self.window.channels
        self.x, self.y = x, Layout(channels_first).users_shape(x[0], (*self.pooled[:2], channels))
        self._work = ELEMENT_WORK * height * width * max(LINE, self.window.channels)

    def forward(self, dtype: np.dtype) -> Operation:
        def trace(plan: Plan, x: Reference, out: Reference) -> None:
            images = self.layout.read(plan, x, self.sample)
            self.layout.write(
                plan, out, self.pooled, lambda y: pooling.max_pool(plan, images, self.window, None, out=y)
            )

        return Operation(planned(trace, 2, dtype, self.batch, self._work), dtype, [self.y])

    def backward(self, dtype: np.dtype, delta_shape: Shape) -> Operation:
        expect_shape(delta_shape, self.y, "delta")

        def trace(plan: Plan, x: Reference, delta: Reference, out: Reference) -> None:
            winners = plan.tensor(self.pooled)
            pooling.max_pool(plan, self.layout.read(plan, x, self.sample), self.window, winners)
            job = plan, self.layout.read(plan, delta, self.pooled), winners, self.window
            self.layout.write(plan, out, self.sample, lambda dx: pooling.max_pool_backward(*job, dx))

        return Operation(planned(trace, 3, dtype, self.batch, 3 * self._work), dtype, [self.x])


_forward = remembered(lambda dtype, *form: _MaxPool(*form).forward(dtype))
_backward = remembered(lambda dtype, delta, *form: _MaxPool(*form).backward(dtype, delta))


def max_pool2d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    channels_first: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The largest value in each window. The stride defaults to the kernel's size."""
    (x,) = inputs = operands("x", x)
    form = x.shape, channels_first, kernel_size, stride, padding, dilation, ceil_mode
    return _forward(x.dtype, *form).result(inputs, out)


def max_pool2d_backward(
    delta: ArrayLike,
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    channels_first: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """∂x: each δ goes to the largest element of its window, the first of equals."""
    x, delta = inputs = operands("x delta", x, delta)
    form = x.shape, channels_first, kernel_size, stride, padding, dilation, ceil_mode
    return _backward(x.dtype, delta.shape, *form).result(inputs, out)
