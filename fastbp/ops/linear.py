"""Dense and convolutional layers on plain arrays. Each call runs a small plan, of the same passes as a network's."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastbp.checks import whole_number
from fastbp.geometry import Convolution, Padding, Sizes, Sliding
from fastbp.model import WEIGHT_WORK
from fastbp.ops.arrays import Shape, expect_shape, operands
from fastbp.ops.layouts import Layout
from fastbp.ops.operation import Operation, planned, remembered
from fastbp.passes import convolution
from fastbp.passes.elementwise import NOTHING, Epilogue
from fastbp.passes.reductions import bias_gradient
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference

Gradients = tuple[np.ndarray, np.ndarray, np.ndarray]


class _Linear:
    """A dense layer or a convolution, on the user's x, w and y of these shapes."""

    def __init__(self, conv: Convolution, layout: Layout, batch: int, x: Shape, w: Shape, y: Shape) -> None:
        self.conv, self.layout, self.batch, self.x, self.w, self.y = conv, layout, batch, x, w, y
        self._filters = conv.window.y.kernel, conv.window.x.kernel, conv.window.channels // conv.groups, conv.filters
        # With few rows, the time goes to reading the weights.
        self._work = math.prod(w) * max(conv.positions, WEIGHT_WORK // max(batch, 1))

    def forward(self, dtype: np.dtype, bias: Shape | None) -> Operation:
        conv, layout = self.conv, self.layout
        if bias not in (None, (1, conv.filters)):
            expect_shape(bias, (conv.filters,), "b")

        def trace(plan: Plan, x: Reference, w: Reference, *rest: Reference) -> None:
            filters, epilogue = layout.read_filters(plan, w, self._filters), Epilogue(rest[0] if bias else None)
            job = plan, conv, layout.read(plan, x, conv.input_shape), filters, epilogue
            layout.write(plan, rest[-1], conv.output_shape, lambda y: convolution.forward(*job, y))

        return Operation(planned(trace, 4 if bias else 3, dtype, self.batch, self._work), dtype, [self.y])

    def backward(self, dtype: np.dtype, delta_shape: Shape) -> Operation:
        conv, layout = self.conv, self.layout
        expect_shape(delta_shape, self.y, "delta")

        def trace(plan: Plan, x: Reference, given: Reference, w: Reference, *results: Reference) -> None:
            filters = layout.read_filters(plan, w, self._filters)
            delta = layout.read(plan, given, conv.output_shape)
            bias_gradient(plan, delta, results[2])
            job = plan, conv, delta, filters, NOTHING, layout.read(plan, x, conv.input_shape)

            def with_dw(dw: Reference) -> None:
                layout.write(plan, results[0], conv.input_shape, lambda dx: convolution.backward(*job, dw, dx))

            layout.write_filters(plan, results[1], self._filters, with_dw)

        return Operation(planned(trace, 6, dtype, self.batch, 2 * self._work), dtype, [self.x, self.w, (conv.filters,)])


def _dense_layer(a: Shape, w: Shape) -> _Linear:
    if len(w) != 2 or 0 in w or a[-1:] != w[:1]:
        raise ValueError(f"expected a of shape (…, in) and w of shape (in, out), got {a} and {w}")
    return _Linear(Convolution.dense(w[:1], w[1]), Layout(False), math.prod(a[:-1]), a, w, (*a[:-1], w[1]))


def _convolution_layer(x: Shape, w: Shape, channels_first: bool, groups: int, *sizes: Any) -> _Linear:
    layout = Layout(channels_first)
    filters, sample, groups = layout.filter_shape(w), layout.sample_shape(x, "x"), whole_number(groups, "groups")
    if sample[-1] != filters[2] * groups:
        raise ValueError(
            f"expected x with {filters[2] * groups} channels, for w of {w} in {groups} group(s), got "
            f"{sample[-1]} in {x} with channels_first={channels_first}"
        )
    conv = Convolution(Sliding.of(2, filters[:2], *sizes).window(sample), filters[3], groups)
    return _Linear(conv, layout, x[0], x, w, layout.users_shape(x[0], conv.output_shape))


_forward = remembered(lambda layer, dtype, bias, *form: layer(*form).forward(dtype, bias))
_backward = remembered(lambda layer, dtype, delta, *form: layer(*form).backward(dtype, delta))


def dense(a: ArrayLike, w: ArrayLike, b: ArrayLike | None = None, *, out: np.ndarray | None = None) -> np.ndarray:
    """z = a·W + b, for a of (…, in) and W of (in, out)."""
    a, w, *bias = inputs = operands("a w", a, w) if b is None else operands("a w b", a, w, b)
    return _forward(_dense_layer, a.dtype, bias[0].shape if bias else None, a.shape, w.shape).result(inputs, out)


def dense_backward(delta: ArrayLike, a: ArrayLike, w: ArrayLike) -> Gradients:
    """(∂a, ∂W, ∂b) = (δ·Wᵀ, aᵀ·δ, the column sums of δ)"""
    a, delta, w = inputs = operands("a delta w", a, delta, w)
    return _backward(_dense_layer, a.dtype, delta.shape, a.shape, w.shape).results(inputs)


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_first: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """y = φ(x)·F + b"""
    x, w, *bias = inputs = operands("x w", x, w) if b is None else operands("x w b", x, w, b)
    form = x.shape, w.shape, channels_first, groups, stride, padding, dilation
    return _forward(_convolution_layer, x.dtype, bias[0].shape if bias else None, *form).result(inputs, out)


def conv2d_backward(
    delta: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_first: bool = False,
) -> Gradients:
    """(∂x, ∂F, ∂b) = (col2im(δ·Fᵀ), φ(x)ᵀ·δ, the column sums of δ)"""
    x, delta, w = inputs = operands("x delta w", x, delta, w)
    form = x.shape, w.shape, channels_first, groups, stride, padding, dilation
    return _backward(_convolution_layer, x.dtype, delta.shape, *form).results(inputs)
