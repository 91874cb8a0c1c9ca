"""Transpositions that move whole tiles, for batches and for weights."""

from fastbp.kernels.transposing import STRIP, Stack, transpose
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Tensor
from fastbp.simd.bridge import Index


def transpose_samples(plan: Plan, x: Tensor, matrices: int, rows: int, columns: int) -> Tensor:
    """Each sample is this many matrices of (rows, columns). Transposes them all."""
    size = rows * columns
    y = plan.tensor(x.shape)
    if plan.sizing.by_samples or matrices > 1:
        block = plan.rows(matrices, size)
        source, target = Stack(block.of(x), size, columns), Stack(block.of(y), size, rows)
        block.call(transpose, source, target, block.count, rows, columns, moved=2 * plan.capacity * x.size)
    else:
        _transpose_in_pieces(plan, Stack(x.data, size, columns), Stack(y.data, size, rows), plan.batch, rows, columns)
    return y


def _transpose_in_pieces(plan: Plan, source: Stack, target: Stack, count: Index, rows: int, columns: int) -> None:
    """Each part takes a stretch of the longer axis."""
    block = plan.split(max(rows, columns), STRIP)
    top, left = (block.first, 0) if rows > columns else (0, block.first)
    source = source._replace(data=source.data + top * source.stride + left)
    target = target._replace(data=target.data + left * target.stride + top)
    sizes = (block.count, columns) if rows > columns else (rows, block.count)
    block.call(transpose, source, target, count, *sizes, moved=2 * plan.most(count) * rows * columns)


def reverse_axes(plan: Plan, w: Tensor, a: int, b: int, c: int) -> Tensor:
    """One array, from (a, b, c) to (c, b, a)."""
    out = plan.tensor((c, b, a), is_batch=False)
    if b < STRIP:
        _transpose_in_pieces(plan, Stack(w.data, c, b * c), Stack(out.data, a, b * a), b, a, c)
    else:
        block = plan.split(b)
        stacks = Stack(w.data + block.first * c, c, b * c), Stack(out.data + block.first * a, a, b * a)
        block.call(transpose, *stacks, block.count, a, c, moved=2 * a * b * c)
    return out
