"""Sums, means and maxima within each sample."""

import itertools
import math
from collections.abc import Collection

from fastbp.kernels import reducing
from fastbp.kernels.reducing import Fold
from fastbp.lowering.pooling import row_tile
from fastbp.lowering.thresholds import LINE
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Tensor


def reduce(plan: Plan, x: Tensor, function: str, axes: Collection[int]) -> Tensor:
    """Neighbouring axes go together, and the outermost first, for that leaves the longest rows."""
    kinds = [(axis in axes, size) for axis, size in enumerate(x.shape) if size > 1]
    runs = [
        (is_reduced, math.prod(size for _, size in run)) for is_reduced, run in itertools.groupby(kinds, lambda k: k[0])
    ]
    fold, count = Fold(function == "max"), 1
    for is_reduced, size in runs:
        if not is_reduced:
            count *= size
            continue
        for length in _stages(size, x.size // count // size):
            x = _reduce_middle(plan, x, fold, count, length, 1 / length if function == "mean" else 1.0)
    return x


def _stages(length: int, columns: int) -> list[int]:
    """Few columns fill the vectors only if a first stage takes many rows side by side."""
    side_by_side = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    return [length // side_by_side, side_by_side] if 1 < columns < LINE and side_by_side > 1 else [length]


def _reduce_middle(plan: Plan, x: Tensor, fold: Fold, count: int, length: int, factor: float) -> Tensor:
    """(count, length, columns) → (count, columns)"""
    columns = x.size // count // length
    y = plan.tensor((count, columns), is_batch=x.is_batch)
    block = plan.rows(count, length * columns, is_batch=x.is_batch)
    arrays = block.of(x), block.of(y)
    if columns == 1:
        block.call(reducing.reduce_rows, fold, *arrays, block.count, length, factor)
    else:
        block.call(
            reducing.reduce_columns, fold, row_tile(plan, columns), *arrays, block.count, length, columns, factor
        )
    return y
