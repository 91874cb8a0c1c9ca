"""Max-pooling on plain arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastbp.graph.geometry import Padding, Sizes, Sliding
from fastbp.graph.ops.windows import MaxPool
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Shape
from fastbp.lowering.thresholds import LINE
from fastbp.ops.arrays import expect_shape, operands
from fastbp.ops.graphs import Function
from fastbp.ops.layouts import Layout
from fastbp.ops.prepared import Prepared, remembered
from fastbp.runtime.sizing import ELEMENT_WORK, Cost


def _pool(sliding: Sliding, layout: Layout, x: Symbolic) -> Symbolic:
    return layout.to_users(emit(MaxPool(sliding), layout.from_users(x)))


class _MaxPool:
    def __init__(self, x: Shape, channels_first: bool, kernel_size: Any, stride: Any, *sizes: Any) -> None:
        height, width, channels = sample = Layout(channels_first).sample_shape(x, "x")
        sliding = Sliding.of(2, kernel_size, kernel_size if stride is None else stride, *sizes).check_pooling()
        down, across, _ = sliding.window(sample)
        self.x = x
        self.y = Layout(channels_first).users_shape(x[0], (down.out, across.out, channels))
        layout = Layout(bool(channels_first) or channels == 1)
        # All planes are pooled alike, so those of several samples can fill the vectors together.
        wanted = math.ceil(LINE / channels) if layout.channels_first else 1
        joined = max(count for count in range(1, wanted + 1) if x[0] % count == 0)
        self.batch, *shape = layout.users_shape(x[0] // joined, (height, width, joined * channels))
        cost = Cost(ELEMENT_WORK * height * width * max(LINE, joined * channels))
        self.function = Function(_pool, (sliding, layout), (tuple(shape),), cost)

    def forward(self, dtype: np.dtype) -> Prepared:
        return Prepared(self.function.forward(dtype, self.batch), dtype, [self.y])

    def backward(self, dtype: np.dtype, delta_shape: Shape) -> Prepared:
        expect_shape(delta_shape, self.y, "delta")
        return Prepared(self.function.backward(dtype, self.batch, given=1), dtype, [self.x])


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
    """The largest value in each window. The stride defaults to the kernel's size.

    x is (N, H, W, C) or, with `channels_first`, (N, C, H, W). The other arguments are those of `MaxPool2d`, and `out`
    takes the result.
    """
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
    """∂x: each δ goes to the largest element of its window, the first of equals.

    `delta` has the shape of the pool's result. The other arguments are those of `max_pool2d`.
    """
    x, delta = inputs = operands("x delta", x, delta)
    form = x.shape, channels_first, kernel_size, stride, padding, dilation, ceil_mode
    return _backward(x.dtype, delta.shape, *form).result(inputs, out)
