"""A matrix product as dot products, for two operands that both lie along the depth and of which one has few rows.

The vectors run along the depth, so nothing is packed, and no lane is wasted on columns that are not there.
"""

from typing import NamedTuple

from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import lane_sum, multiply_add
from fastbp.simd.memory import lanes, load, local, strided, zeros
from fastbp.simd.system import do_not_unroll
from fastbp.simd.values import Tile, TileShape

DEPTH_BLOCK = 1024  # keeps a tile's rows in the first cache, and bounds the rounding error


class Factor(NamedTuple):
    """factor[i, k] = data[i·depth + k], for `count` rows. In the result, its rows lie `step` apart."""

    data: Pointer
    count: Index
    step: int


@formula
def across(shape: TileShape) -> TileShape:
    """The tile with its two sides swapped."""
    return TileShape(shape.vectors, shape.rows, shape.lanes)


@formula
def add_products(
    sums: Vector, many: Pointer, many_rows: tuple[Index, ...], few: Pointer, few_rows: tuple[Index, ...], count: Index
) -> Vector:
    """sums[i, j] + many[i]·few[j], lane by lane."""
    others = Tile([load(few + row, count).vectors[0] for row in few_rows], sums.dtype)
    own = (Tile(load(many + row, count).vectors * len(few_rows), sums.dtype) for row in many_rows)
    return Tile.stack([multiply_add(factor, others, row) for factor, row in zip(own, sums.split(), strict=True)])


@formula
def store_lane_sums(target: Pointer, sums: Vector) -> None:
    for index, vector in enumerate(sums.vectors):
        target[index] = lane_sum(Tile([vector], sums.dtype))


@kernel
def dot_products(shape: TileShape, many: Factor, few: Factor, out: Pointer, depth: int) -> None:
    """out[i·many.step + j·few.step] = Σₖ many[i, k]·few[j, k], in tiles of shape.rows × shape.vectors sums."""
    totals = local(shape.rows * shape.vectors, out)
    for i in range(0, many.count, shape.rows):
        many_rows = strided(shape, depth, many.count - i)
        for top in range(0, depth, DEPTH_BLOCK):
            size = min(DEPTH_BLOCK, depth - top)
            whole = size - size % lanes(out)
            for j in range(0, few.count, shape.vectors):
                a, b = many.data + (i * depth + top), few.data + (j * depth + top)
                few_rows, sums = strided(across(shape), depth, few.count - j), zeros(shape, out)
                for k in range(0, whole, lanes(out)):
                    sums = add_products(sums, a + k, many_rows, b + k, few_rows, None)
                    do_not_unroll()
                if whole < size:
                    sums = add_products(sums, a + whole, many_rows, b + whole, few_rows, size - whole)
                store_lane_sums(totals, sums)
                for row in range(min(shape.rows, many.count - i)):
                    for column in range(min(shape.vectors, few.count - j)):
                        target = out + ((i + row) * many.step + (j + column) * few.step)
                        total = totals[row * shape.vectors + column]
                        target[0] = target[0] + total if top else total
                        do_not_unroll()


@footprint(dot_products)
def _(shape: TileShape, many: Factor, few: Factor, out: Pointer, depth: int) -> Accesses:
    yield from (reads(factor.data, factor.count * depth) for factor in (many, few))
    yield writes(out, Along(many.count, many.step), Along(few.count, few.step))
