"""Sums and maxima along one axis."""

import math
import operator
from dataclasses import dataclass

from fastbp.kernels.expressions import FUNCTIONS
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import fold_lanes
from fastbp.simd.memory import lanes, load_like, load_or, one_vector, store
from fastbp.simd.system import do_not_unroll
from fastbp.simd.values import Static, Tile, TileShape

BLOCK = 64  # terms that are summed apart, which bounds the rounding error


@dataclass(frozen=True)
class Fold(Static):
    is_maximum: bool  # or else a sum

    @property
    def neutral(self) -> float:
        return -math.inf if self.is_maximum else 0.0

    def __call__(self, a: Vector, b: Vector) -> Vector:
        return (FUNCTIONS["maximum"] if self.is_maximum else operator.add)(a, b)


@formula
def nothing_yet(fold: Fold, shape: TileShape, like: Pointer) -> Vector:
    return Tile.full(shape, fold.neutral, like.dtype)


@formula
def folded(fold: Fold, a: Vector, b: Vector) -> Vector:
    return fold(a, b)


@formula
def terms_at(fold: Fold, start: Pointer, count: Index) -> Vector:
    return load_or(start, count, fold.neutral)


@formula
def folded_lanes(fold: Fold, x: Vector) -> Index:
    return fold_lanes(fold, x)


@kernel
def reduce_rows(fold: Fold, x: Pointer, out: Pointer, rows: int, length: int, factor: float) -> None:
    """out[i] = factor · foldₖ x[i, k], for x of (rows, length)."""
    for i in range(rows):
        total = nothing_yet(fold, one_vector(x), x)
        for left in range(0, length, BLOCK * lanes(x)):
            block = nothing_yet(fold, one_vector(x), x)
            for k in range(left, min(left + BLOCK * lanes(x), length), lanes(x)):
                block = folded(fold, block, terms_at(fold, x + (i * length + k), length - k))
                do_not_unroll()
            total = folded(fold, total, block)
        out[i] = folded_lanes(fold, total) * factor


@footprint(reduce_rows)
def _(fold: Fold, x: Pointer, out: Pointer, rows: Index, length: int, factor: float) -> Accesses:
    yield reads(x, rows * length)
    yield writes(out, rows)


@kernel
def reduce_columns(
    fold: Fold, shape: TileShape, x: Pointer, out: Pointer, count: int, length: int, columns: int, factor: float
) -> None:
    """out[i, j] = factor · foldₖ x[i, k, j], for x of (count, length, columns), in row tiles of `shape`."""
    for i in range(count):
        for j in range(0, columns, shape.width):
            total = nothing_yet(fold, shape, x)
            for top in range(0, length, BLOCK):
                block = nothing_yet(fold, shape, x)
                for k in range(top, min(top + BLOCK, length)):
                    block = folded(fold, block, load_like(block, x + ((i * length + k) * columns + j), columns - j))
                    do_not_unroll()
                total = folded(fold, total, block)
            store(out + (i * columns + j), total * factor, columns - j)


@footprint(reduce_columns)
def _(
    fold: Fold, shape: TileShape, x: Pointer, out: Pointer, count: Index, length: int, columns: int, factor: float
) -> Accesses:
    yield reads(x, count * length * columns)
    yield writes(out, count * columns)
