"""Slices, pads, joins, transposes and takes. Each is a copy between strided arrays, by the fastest kernel that fits."""

import itertools
import math
from collections.abc import Sequence

from fastbp.graph.values import Shape
from fastbp.kernels import copying, taking
from fastbp.lowering.expressions import COPY, add_expression
from fastbp.lowering.strides import Strided, merged, row_range
from fastbp.lowering.transposing import reverse_axes, transpose_samples
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Tensor


def _new(plan: Plan, like: Tensor, shape: Shape) -> Tensor:
    return plan.tensor(shape, like.data.dtype, like.is_batch)


def _row_stride(array: Strided, rows: int, columns: int) -> int | None:
    """The distance between rows, if they are contiguous and evenly spaced throughout the batch."""
    strides = array.strides if columns == 1 else array.strides[:-1]
    stride = strides[0] if strides else array.tensor.size
    is_even = len(strides) <= 1 and stride * rows == array.tensor.size
    return stride if is_even and (columns == 1 or array.strides[-1] == 1) else None


def copy(plan: Plan, shape: Shape, source: Strided, target: Strided, overwrites: bool = False) -> None:
    shape, (source, target) = merged(shape, [source, target])
    for columns in () if overwrites else (*shape[-1:], 1):
        rows = math.prod(shape) // columns
        strides = [_row_stride(array, rows, columns) for array in (source, target)]
        if None not in strides:
            block = plan.rows(
                rows, max(source.tensor.size, target.tensor.size) // rows, is_batch=target.tensor.is_batch
            )
            sides = (
                block.of(source.tensor) + source.start,
                strides[0],
                block.of(target.tensor) + target.start,
                strides[1],
            )
            block.call(copying.copy_columns, *sides, block.count, columns)
            return
    add_expression(plan, COPY, shape, [source], [], [target], overwrites)


def gathered(plan: Plan, source: Strided, shape: Shape) -> Tensor:
    """The elements in order. That is the tensor itself, if they lie so."""
    x = source.tensor
    sizes, (plain,) = merged(shape, [source])
    if plain.strides in ((), (1,)) and math.prod(sizes) == x.size:
        return x
    if math.prod(sizes) == x.size and x.data.dtype == plan.dtype and (transposed := _transposed(plan, sizes, plain)):
        return transposed
    y = _new(plan, x, shape)
    copy(plan, shape, source, Strided.over(y, shape))
    return y


def _transposed(plan: Plan, sizes: Shape, source: Strided) -> Tensor | None:
    """For the orders that the transposing kernel gives."""
    x = source.tensor
    if x.is_batch and len(sizes) <= 3:
        matrices, columns, rows = (1, 1, *sizes)[-3:]
        if source.strides == (rows * columns, 1, columns)[-len(sizes) :]:
            return transpose_samples(plan, x, matrices, rows, columns)
    elif len(sizes) in (2, 3) and source.strides == (1, sizes[0], sizes[0] * sizes[1])[: len(sizes)]:
        return reverse_axes(plan, x, sizes[-1], math.prod(sizes[1:-1]), sizes[0])
    return None


def scattered(plan: Plan, x: Tensor, spans: Sequence[range], shape: Shape, filler: float = 0.0) -> Tensor:
    """A tensor of this shape that holds x at these spans, and the filler elsewhere."""
    lengths = tuple(map(len, spans))
    y = _new(plan, x, shape)
    is_partial = x.size < y.size
    if is_partial:
        add_expression(plan, COPY, shape, [], [filler], [Strided.over(y, shape)])
    copy(plan, lengths, Strided.over(x.reshape(lengths), lengths), Strided.sliced(y, spans), overwrites=is_partial)
    return y


def joined(plan: Plan, pieces: Sequence[Tensor], axis: int, shape: Shape) -> Tensor:
    y = _new(plan, pieces[0], shape)
    bounds = itertools.pairwise(itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0))
    for piece, (start, stop) in zip(pieces, bounds, strict=True):
        spans = [range(start, stop) if each == axis else range(size) for each, size in enumerate(shape)]
        copy(plan, piece.shape, Strided.over(piece, piece.shape), Strided.sliced(y, spans))
    return y


def _lines(plan: Plan, axis: int, *tensors: Tensor) -> tuple[Block, list[taking.Lines]]:
    """A loop over the lines along an axis. The tensors broadcast to the last one along the others."""
    out = tensors[-1]
    rest = out.shape[:axis] + out.shape[axis + 1 :]
    arrays = [Strided.over(tensor, tensor.shape) for tensor in tensors]
    starts = [array._replace(strides=array.strides[:axis] + array.strides[axis + 1 :]) for array in arrays]
    rest, starts = merged(rest, starts)
    block = plan.rows(math.prod(rest), max(tensor.shape[axis] for tensor in tensors), is_batch=out.is_batch)
    pairs = zip(starts, arrays, strict=True)
    return block, [taking.Lines(s.in_rows(block, rest), a.tensor.shape[axis], a.strides[axis]) for s, a in pairs]  # type: ignore[arg-type]


def take_along(plan: Plan, x: Tensor, indices: Tensor, axis: int, y: Tensor) -> Tensor:
    length = x.shape[axis]
    fault = plan.fault(
        f"an index of np.take_along_axis is not a whole number from {-length} to {length - 1}", ValueError
    )
    block, lines = _lines(plan, axis, x, indices, y)
    block.call(taking.take_along, *lines, row_range(block), fault)
    return y


def add_along(plan: Plan, delta: Tensor, indices: Tensor, axis: int, dx: Tensor) -> Tensor:
    block, lines = _lines(plan, axis, delta, indices, dx)
    block.call(taking.add_along, *lines, row_range(block))
    return dx
