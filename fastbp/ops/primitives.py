"""The four kernels of backpropagation: im2row, col2im, bias sums and the Hadamard step."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastbp.checks import one_of, whole_number
from fastbp.engine import parts_for
from fastbp.geometry import Padding, Sizes, Sliding, check_size
from fastbp.kernels.activations import parallel_hadamard
from fastbp.kernels.im2row import Window, parallel_col2im, parallel_im2row
from fastbp.kernels.sums import parallel_column_sums
from fastbp.layers.activations import BY_NAME, ElementwiseLayer
from fastbp.ops.arrays import channels_last, channels_last_shape, compute, expect_shape, operands, result
from fastbp.passes.reductions import LINE, padded
from fastbp.runtime.threads import launch

ELEMENT_WORK = 8  # moving one number takes about as long as this many multiply-adds


class _Patches:
    """The geometry of φ for one batch of images."""

    def __init__(self, x_shape: Sequence[int], sliding: Sliding, channels_first: bool) -> None:
        self.x_shape = tuple(whole_number(size, "x_shape", 0, math.inf) for size in np.atleast_1d(x_shape).tolist())
        self.batch, *sample = channels_last_shape(self.x_shape, "x", channels_first)
        self.window: Window = sliding.window(tuple(sample))
        y, x, channels = self.window
        self.shape = self.batch * y.out * x.out, y.kernel * x.kernel * channels
        check_size((y.out * x.out, self.shape[1]), "one sample's rows")
        self.parts, self._channels_first = parts_for(ELEMENT_WORK * math.prod(self.shape)), channels_first

    def taps_first(self, rows: np.ndarray) -> np.ndarray:
        """A view of the user's rows with the columns in the kernels' order."""
        if not self._channels_first:
            return rows
        return rows.reshape(len(rows), self.window.channels, self.shape[1] // self.window.channels).swapaxes(1, 2)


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
    """φ(x), of (N·OH·OW, kh·kw·C): a row for each output position, a column for each kernel offset and channel."""
    (x,) = operands(x=x)
    patches = _Patches(x.shape, Sliding.of(2, kernel_size, stride, padding, dilation), channels_first)
    out, lines = result(out, patches.shape, x.dtype), patches.batch * patches.window.y.out

    def gather(images: np.ndarray, rows: np.ndarray) -> None:
        launch(parallel_im2row, images, rows, *patches.window, lines, parts=patches.parts)

    compute(gather, [channels_last(x, channels_first)], [patches.taps_first(out)])
    return out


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
    """The adjoint of `im2row`: adds each entry of `rows` to the element of x that it was copied from."""
    (rows,) = operands(rows=rows)
    patches = _Patches(x_shape, Sliding.of(2, kernel_size, stride, padding, dilation), channels_first)
    expect_shape(rows, patches.shape, "rows")
    out, lines = result(out, patches.x_shape, rows.dtype), patches.batch * patches.window.y.size

    def scatter(rows: np.ndarray, images: np.ndarray) -> None:
        launch(parallel_col2im, rows, images, *patches.window, lines, parts=patches.parts)

    compute(scatter, [patches.taps_first(rows)], [channels_last(out, channels_first)])
    return out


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
    """The matrix M in compact form: the flat index in x that each entry of φ(x) copies, or −1 in the padding."""
    sizes = kernel_size, stride, padding, dilation
    patches = _Patches(x_shape, Sliding.of(2, *sizes), channels_first)
    out = result(out, patches.shape, np.dtype(np.int64))
    counted_from_one = np.arange(1.0, math.prod(patches.x_shape) + 1).reshape(patches.x_shape)
    return np.subtract(im2row(counted_from_one, *sizes, channels_first=channels_first), 1, out, casting="unsafe")


def _column_sums(matrix: np.ndarray) -> np.ndarray:
    """In float64."""
    (rows, columns), parts = matrix.shape, parts_for(ELEMENT_WORK * matrix.size)
    totals = np.empty((min(parts, rows) or 1, padded(columns)))
    launch(parallel_column_sums, matrix, totals, totals.shape[1], rows, columns, parts=len(totals))
    return totals[:, :columns].sum(axis=0)


def bias_grad(delta: ArrayLike, channels_first: bool = False, *, out: np.ndarray | None = None) -> np.ndarray:
    """The sums of δ over every axis but the channels'. They are accurate in float32 over any number of rows."""
    (delta,) = operands(delta=delta)
    if delta.ndim < 2:
        raise ValueError(f"expected delta with a batch axis and a channel axis, got shape {delta.shape}")
    channels, flat = delta.shape[1 if channels_first else -1], np.ascontiguousarray(delta).reshape(-1)
    out = result(out, (channels,), delta.dtype)
    if not flat.size:
        out[...] = 0
    elif channels_first and delta.ndim > 2:
        out[...] = _column_sums(flat.reshape(len(delta), -1)).reshape(channels, -1).sum(axis=1)
    elif channels >= LINE or flat.size < LINE * LINE * channels:
        out[...] = _column_sums(flat.reshape(-1, channels))
    else:  # several narrow rows count as one, which fills the vectors
        width = LINE * channels
        whole, rest = np.split(flat, [flat.size // width * width])
        sums = np.concatenate([_column_sums(whole.reshape(-1, width)), rest])
        out[...] = sums.reshape(-1, channels).sum(axis=0)
    return out


def hadamard(
    grad: ArrayLike, z: ArrayLike, activation: str | ElementwiseLayer, *, out: np.ndarray | None = None
) -> np.ndarray:
    """grad ⊙ f′(z), in one pass. `activation` is a name such as "relu", or an element-wise layer."""
    if not isinstance(activation, ElementwiseLayer):
        name = activation.lower().replace("_", "") if isinstance(activation, str) else activation
        activation = BY_NAME[one_of(name, "activation, unless an element-wise layer,", BY_NAME)]()
    (grad, z), slope = operands(grad=grad, z=z), activation.nonlinearity().slope
    expect_shape(z, grad.shape, "z")
    out = result(out, grad.shape, grad.dtype)

    def multiply(grad: np.ndarray, z: np.ndarray, out: np.ndarray) -> None:
        launch(parallel_hadamard, grad, z, slope, out, out.size, parts=parts_for(ELEMENT_WORK * out.size))

    compute(multiply, [grad, z], [out])
    return out
