"""Changes of layout, for batches and for weights."""

import math

from fastbp.kernels.transposing import STRIP, Stack, transpose
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor


def transpose_samples(plan: Plan, x: Tensor, rows: int, out: Reference | None = None, matrices: int = 1) -> Tensor:
    """Each sample is this many matrices of `rows` rows. Transposes them all."""
    size = x.size // matrices
    columns = size // rows
    if 1 in (rows, columns) and not out:
        return x
    y = plan.output(x.shape, out)
    if plan.by_samples or matrices > 1:
        block = plan.rows(matrices, size)
        source, target = Stack(block.of(x), size, columns), Stack(block.of(y), size, rows)
        block.call(transpose, source, target, block.count, rows, columns, moved=2 * plan.batch * x.size)
    else:
        _transpose_in_pieces(plan, Stack(x.data, size, columns), Stack(y.data, size, rows), plan.batch, rows, columns)
    return y


def _transpose_in_pieces(plan: Plan, source: Stack, target: Stack, count: int, rows: int, columns: int) -> None:
    """Each part takes a stretch of the longer axis."""
    block, moved = plan.split(max(rows, columns), STRIP), 2 * count * rows * columns
    top, left = (block.first, 0) if rows > columns else (0, block.first)
    source = source._replace(data=source.data + top * source.stride + left)
    target = target._replace(data=target.data + left * target.stride + top)
    sizes = (block.count, columns) if rows > columns else (rows, block.count)
    block.call(transpose, source, target, count, *sizes, moved=moved)


def _reverse_axes(plan: Plan, source: Reference, a: int, b: int, c: int, out: Reference) -> None:
    """(a, b, c) → (c, b, a)"""
    if a == 1 or c == 1:  # a plain matrix
        a, b, c = (b, 1, c) if a == 1 else (a, 1, b)
    if b < STRIP:
        _transpose_in_pieces(plan, Stack(source, c, b * c), Stack(out, a, b * a), b, a, c)
    else:
        block = plan.split(b)
        stacks = Stack(source + block.first * c, c, b * c), Stack(out + block.first * a, a, b * a)
        block.call(transpose, *stacks, block.count, a, c, moved=2 * a * b * c)


def filters_last(plan: Plan, w: Reference, shape: tuple[int, ...]) -> Reference:
    """Filters of (out, in, …) as (…, in, out), which is `shape`."""
    out = plan.buffer(math.prod(shape))
    _reverse_axes(plan, w, shape[-1], shape[-2], math.prod(shape[:-2]), out)
    return out


def filters_first(plan: Plan, w: Reference, shape: tuple[int, ...], out: Reference) -> None:
    """The opposite of `filters_last`."""
    _reverse_axes(plan, w, math.prod(shape[:-2]), shape[-2], shape[-1], out)
