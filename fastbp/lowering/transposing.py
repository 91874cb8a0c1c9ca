"""Transpositions that move whole tiles, for batches and for weights."""

import numpy as np

from fastbp.kernels.transposing import STRIP, Stack, transpose
from fastbp.lowering.operands import grid, steps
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


def _swapped(outer: int, inner: int, length: int) -> np.ndarray:
    """The offsets of rows of this length, counted as (outer, inner), that lie as (inner, outer)."""
    return grid(steps(outer, length), steps(inner, outer * length))


def reverse_axes(plan: Plan, w: Tensor, a: int, b: int, c: int) -> Tensor:
    """One array, from (a, b, c) to (c, b, a)."""
    out = plan.tensor((c, b, a), is_batch=False)
    if b > 1 and c < STRIP <= a:  # as for filters of (out, in, taps), whose few taps would not fill the tiles
        block = plan.split(a, STRIP)
        stacks = Stack(w.data + block.first * (b * c), 0, b * c), Stack(out.data + block.first, 0, _swapped(b, c, a))
        block.call(transpose, *stacks, 1, block.count, b * c, moved=2 * a * b * c)
    elif b > 1 and a < STRIP <= c:
        block = plan.split(c, STRIP)
        stacks = Stack(w.data + block.first, 0, _swapped(b, a, c)), Stack(out.data + block.first * (b * a), 0, b * a)
        block.call(transpose, *stacks, 1, b * a, block.count, moved=2 * a * b * c)
    elif b < STRIP:
        _transpose_in_pieces(plan, Stack(w.data, c, b * c), Stack(out.data, a, b * a), b, a, c)
    else:
        block = plan.split(b)
        stacks = Stack(w.data + block.first * c, c, b * c), Stack(out.data + block.first * a, a, b * a)
        block.call(transpose, *stacks, block.count, a, c, moved=2 * a * b * c)
    return out
