"""The four kernels of backpropagation: im2row, col2im, bias sums and the Hadamard step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastbp.graph.geometry import Padding, Sizes, Sliding, check_size
from fastbp.graph.ops.windows import Patches
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Shape
from fastbp.kernels import sums
from fastbp.kernels.activations import parallel_hadamard
from fastbp.kernels.im2row import Window, parallel_col2im, parallel_im2row
from fastbp.layers.activations import BY_NAME, Activation, ElementwiseLayer
from fastbp.lowering.shares import padded, rows_in_whole_lines
from fastbp.lowering.thresholds import LINE
from fastbp.ops.arrays import FLOAT64, checked_output, expect_shape, operands
from fastbp.ops.graphs import Function
from fastbp.ops.layouts import Layout
from fastbp.ops.prepared import Prepared, launched, remembered
from fastbp.runtime.sizing import ELEMENT_WORK, Cost, parts_for
from fastbp.support.checks import one_of, whole_number

FEW_CHANNELS = 8  # transposing fewer does not pay


class _Patches:
    """The geometry of φ for one batch of images."""

    def __init__(self, x_shape: Any, channels_first: bool, *sizes: Any) -> None:
        self.x_shape = tuple(whole_number(size, "x_shape", 0, math.inf) for size in np.atleast_1d(x_shape).tolist())
        self.layout = Layout(bool(channels_first))
        self.sample, self.batch = self.layout.sample_shape(self.x_shape, "x"), self.x_shape[0]
        self.sliding = Sliding.of(2, *sizes)
        self.window: Window = self.sliding.window(self.sample)
        y, x, channels = self.window
        self.positions, self.taps = y.out * x.out, y.kernel * x.kernel
        check_size((self.positions, self.taps * channels), "one sample's rows")
        self.shape = self.batch * self.positions, self.taps * channels
        self.work = ELEMENT_WORK * self.positions * self.shape[1]  # of one sample

    def with_channels_first(self) -> Function:
        return Function(_patches_of_planes, (self.sliding,), (self.x_shape[1:],), Cost(self.work))


def _patches_of_planes(sliding: Sliding, x: Symbolic) -> Symbolic:
    return emit(Patches(sliding), Layout(channels_first=True).from_users(x)).swapaxes(-1, -2)


@remembered
def _im2row(dtype: np.dtype, *form: Any) -> Prepared:
    p = _Patches(*form)

    if p.layout.channels_first and p.window.channels > 1:
        return Prepared(p.with_channels_first().forward(dtype, p.batch), dtype, [p.shape])
    lines, parts = p.batch * p.window.y.out, parts_for(p.batch * p.work)
    return Prepared(launched(parallel_im2row, [dtype] * 2, *p.window, lines, parts=parts), dtype, [p.shape])


@remembered
def _col2im(dtype: np.dtype, rows_shape: Shape, *form: Any) -> Prepared:
    p = _Patches(*form)
    expect_shape(rows_shape, p.shape, "rows")

    if p.layout.channels_first and p.window.channels >= FEW_CHANNELS:
        return Prepared(p.with_channels_first().backward(dtype, p.batch, given=0), dtype, [p.x_shape])
    lines, parts = p.batch * p.window.y.size, parts_for(p.batch * p.work)
    sizes = *p.window, lines, p.layout.channels_first or p.window.channels == 1
    return Prepared(launched(parallel_col2im, [dtype] * 2, *sizes, parts=parts), dtype, [p.x_shape])


def im2row(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    channels_first: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """φ(x), of (N·OH·OW, kh·kw·C): a row for each output position, a column for each kernel offset and channel.

    x is (N, H, W, C). `kernel_size`, `stride`, `padding` and `dilation` are as in `Conv2d`. With `channels_first`, x is
    (N, C, H, W) and the columns are ordered (C, kh, kw). `out` takes the result.
    """
    (x,) = inputs = operands("x", x)
    return _im2row(x.dtype, x.shape, channels_first, kernel_size, stride, padding, dilation).result(inputs, out)


def col2im(
    rows: ArrayLike,
    x_shape: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    channels_first: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The adjoint of `im2row`: adds each entry of `rows` to the element of x that it was copied from.

    The result has `x_shape`. The other arguments are those of `im2row`.
    """
    (rows,) = inputs = operands("rows", rows)
    operation = _col2im(rows.dtype, rows.shape, x_shape, channels_first, kernel_size, stride, padding, dilation)
    return operation.result(inputs, out)


def im2row_indices(
    x_shape: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    *,
    channels_first: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The matrix M in compact form: the flat index in x that each entry of φ(x) copies, or −1 in the padding.

    It takes the arguments of `im2row`, with `x_shape` in place of x.
    """
    sizes = kernel_size, stride, padding, dilation
    patches, index = _Patches(x_shape, channels_first, *sizes), np.dtype(np.int64)
    out = np.empty(patches.shape, index) if out is None else checked_output(out, patches.shape, index)
    counted_from_one = np.arange(1.0, math.prod(patches.x_shape) + 1).reshape(patches.x_shape)
    return np.subtract(im2row(counted_from_one, *sizes, channels_first=channels_first), 1, out, casting="unsafe")


@remembered
def _bias_grad(dtype: np.dtype, shape: Shape, channels_first: bool) -> Prepared:
    if len(shape) < 2:
        raise ValueError(f"expected delta with a batch axis and a channel axis, got shape {shape}")
    size, channels = math.prod(shape), shape[1 if channels_first else -1]
    if not size:
        return Prepared(None, dtype, [(channels,)])
    plane, parts = math.prod(shape[2:]) if channels_first and channels > 1 else 1, parts_for(ELEMENT_WORK * size)
    # Rows are joined until they fill whole vectors and, if they must come from memory, until they are long.
    joined = rows_in_whole_lines(channels) if plane == 1 and channels < sums.LONG_ROW else 1
    if plane == 1 and size > 2**22 * parts:
        joined *= math.ceil(sums.LONG_ROW / (joined * channels))
    sizes = sums.Terms(size // (channels * plane), channels, plane, joined, padded(joined * channels) + LINE)
    room = parts * sizes.stride * FLOAT64.itemsize
    launch = launched(sums.parallel_channel_sums, [FLOAT64, dtype, dtype], sizes, parts=parts, room=room)
    return Prepared(launch, dtype, [(channels,)])


def bias_grad(delta: ArrayLike, channels_first: bool = False, *, out: np.ndarray | None = None) -> np.ndarray:
    """The sums of δ over every axis but the channels'. They are accurate in float32 over any number of rows.

    `delta` is (…, C) or, with `channels_first`, (N, C, …). The result is (C,), in `out` if that is given.
    """
    (delta,) = inputs = operands("delta", delta)
    return _bias_grad(delta.dtype, delta.shape, channels_first).result(inputs, out)


@remembered
def _hadamard(dtype: np.dtype, shape: Shape, z_shape: Shape, activation: Any) -> Prepared:
    if not isinstance(activation, ElementwiseLayer):
        name = activation.lower().replace("_", "") if isinstance(activation, str) else activation
        activation = BY_NAME[one_of(name, "activation, unless an element-wise layer,", BY_NAME)]()
    expect_shape(z_shape, shape, "z")
    size = math.prod(shape)
    if isinstance(activation, Activation) and not activation.derivative:
        return Prepared(
            Function(activation.on, (), ((),), Cost(ELEMENT_WORK)).backward(dtype, size, given=1), dtype, [shape]
        )
    slope = activation.nonlinearity().slope
    launch = launched(parallel_hadamard, [dtype] * 3, slope, size, parts=parts_for(ELEMENT_WORK * size))
    return Prepared(launch, dtype, [shape], works_in_place=True)


def hadamard(
    grad: ArrayLike, z: ArrayLike, activation: str | ElementwiseLayer, *, out: np.ndarray | None = None
) -> np.ndarray:
    """grad ⊙ f′(z), in one pass. `activation` is a name such as "relu", or an element-wise layer."""
    grad, z = operands("grad z", grad, z)
    return _hadamard(grad.dtype, grad.shape, z.shape, activation).result((z, grad), out)
