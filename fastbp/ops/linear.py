"""Dense and convolutional layers on plain arrays. Each call runs a small graph, of the same ops as a network's."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbp.graph.geometry import Padding, Sizes, Sliding
from fastbp.graph.ops.linear import Convolve, Linear, MatMul
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Shape
from fastbp.ops.arrays import expect_shape, operands
from fastbp.ops.graphs import Function
from fastbp.ops.layouts import Layout
from fastbp.ops.prepared import Prepared, remembered
from fastbp.runtime.sizing import WEIGHT_WORK, Cost
from fastbp.support.checks import precision_name, whole_number

Gradients = tuple[np.ndarray, np.ndarray, np.ndarray]


def _product(op: Linear, layout: Layout, x: Symbolic, w: Symbolic, *bias: Symbolic) -> Symbolic:
    return layout.to_users(emit(op, layout.from_users(x), layout.filters_from_users(w), *bias))


class _Linear(NamedTuple):
    """A dense layer or a convolution, on the user's x, w and y of these shapes."""

    function: Function  # without a bias
    batch: int
    x: Shape
    w: Shape
    y: Shape
    filters: int

    def _with_bias(self) -> Function:
        return self.function._replace(shapes=(*self.function.shapes, (self.filters,)))

    def forward(self, dtype: np.dtype, bias: Shape | None) -> Prepared:
        if bias is not None and bias != (1, self.filters):
            expect_shape(bias, (self.filters,), "b")
        return Prepared((self._with_bias() if bias else self.function).forward(dtype, self.batch), dtype, [self.y])

    def backward(self, dtype: np.dtype, delta_shape: Shape) -> Prepared:
        expect_shape(delta_shape, self.y, "delta")
        return Prepared(
            self._with_bias().backward(dtype, self.batch, given=2), dtype, [self.x, self.w, (self.filters,)]
        )


def _cost(w: Shape, positions: int) -> Cost:
    return Cost(math.prod(w) * positions, math.prod(w) * WEIGHT_WORK)


def _dense_layer(a: Shape, w: Shape) -> _Linear:
    if len(w) != 2 or 0 in w or a[-1:] != w[:1]:
        raise ValueError(f"expected a of shape (…, in) and w of shape (in, out), got {a} and {w}")
    function = Function(_product, (MatMul(), Layout(False)), (w[:1], w), _cost(w, 1))
    return _Linear(function, math.prod(a[:-1]), a, w, (*a[:-1], w[1]), w[1])


def _convolution_layer(x: Shape, w: Shape, channels_first: bool, precision: str, groups: int, *sizes: Any) -> _Linear:
    layout = Layout(bool(channels_first))
    filters, sample, groups = layout.filter_shape(w), layout.sample_shape(x, "x"), whole_number(groups, "groups")
    if sample[-1] != filters[2] * groups:
        raise ValueError(
            f"expected x with {filters[2] * groups} channels, for w of {w} in {groups} group(s), got "
            f"{sample[-1]} in {x} with channels_first={channels_first}"
        )
    op = Convolve(Sliding.of(2, filters[:2], *sizes), groups)
    conv = op.geometry(sample, filters)
    function = Function(_product, (op, layout), (x[1:], w), _cost(w, conv.positions), precision_name(precision))
    return _Linear(function, x[0], x, w, layout.users_shape(x[0], conv.output_shape), conv.filters)


_forward = remembered(lambda layer, dtype, bias, *form: layer(*form).forward(dtype, bias))
_backward = remembered(lambda layer, dtype, delta, *form: layer(*form).backward(dtype, delta))


def dense(a: ArrayLike, w: ArrayLike, b: ArrayLike | None = None, *, out: np.ndarray | None = None) -> np.ndarray:
    """z = a·W + b, for a of (…, in) and W of (in, out)."""
    a, w, *bias = inputs = operands("a w", a, w) if b is None else operands("a w b", a, w, b)
    return _forward(_dense_layer, a.dtype, bias[0].shape if bias else None, a.shape, w.shape).result(inputs, out)


def dense_backward(delta: ArrayLike, a: ArrayLike, w: ArrayLike) -> Gradients:
    """(∂a, ∂W, ∂b) = (δ·Wᵀ, aᵀ·δ, the column sums of δ)

    `delta` is (…, out), a is (…, in) and w is (in, out).
    """
    a, delta, w = operands("a delta w", a, delta, w)
    return _backward(_dense_layer, a.dtype, delta.shape, a.shape, w.shape).results((a, w, delta))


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
    precision: str = "full",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """y = φ(x)·F + b

    x is (N, H, W, in), w is (kh, kw, in / groups, out), b is (out,) or None, and y is (N, OH, OW, out). With
    `channels_first`, images and filters are laid out as in PyTorch. `stride`, `padding`, `dilation` and `groups` are as
    in `Conv2d`, and `precision` as in `Network`. `out` takes the result.
    """
    x, w, *bias = inputs = operands("x w", x, w) if b is None else operands("x w b", x, w, b)
    form = x.shape, w.shape, channels_first, precision, groups, stride, padding, dilation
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
    precision: str = "full",
) -> Gradients:
    """(∂x, ∂F, ∂b) = (col2im(δ·Fᵀ), φ(x)ᵀ·δ, the column sums of δ)

    `delta` has the shape of y. The other arguments are those of `conv2d`.
    """
    x, delta, w = operands("x delta w", x, delta, w)
    form = x.shape, w.shape, channels_first, precision, groups, stride, padding, dilation
    return _backward(_convolution_layer, x.dtype, delta.shape, *form).results((x, w, delta))
