"""A matrix product that leaves out the terms in which A is zero, as half or more are after a ReLU.

It adds the others in the order of `matmul.multiply`, and so gives the same numbers. That lets the data choose.
"""

from typing import NamedTuple

from fastbp.kernels.matmul import Extents, Finish, Left, Result, Right, even_step, finished, multiply, plus_tile
from fastbp.kernels.mixed import Room, multiply_mixed
from fastbp.runtime.compiler import kernel
from fastbp.runtime.fetching import take_errand
from fastbp.runtime.footprints import FOOTPRINTS, footprint
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.cpu import CPU, KIB
from fastbp.simd.functions import count_bits, lane_bits, lane_sum, lowest_bit, multiply_add
from fastbp.simd.memory import (
    lanes,
    load,
    load_tile,
    local,
    look_up,
    offset_of,
    one_line,
    prefetch,
    prefetch_far,
    store_tile,
    strided,
    zeros,
)
from fastbp.simd.system import do_not_unroll, opaque
from fastbp.simd.values import TileShape

VECTORS = 8  # of sums: enough to keep the multipliers busy
# Terms, with one bit each. Their rows of B stay in a first cache of 32 KiB while A's rows go by.
STRETCH = min(64, 24 * KIB // (VECTORS * CPU.vector_bytes))
MOST_ROWS = 256  # whose partial sums stay in the second cache
ROWS_AHEAD = 6
ERRAND_STEPS = 8  # for each row of a stretch
SAMPLED_ROWS = 5


class RowStarts(NamedTuple):
    """Row i of A starts at data + starts[i]."""

    data: Pointer
    starts: Pointer
    rows: int


class Panels(NamedTuple):
    """Neighbouring panels of B, which start at data + offsets[n]."""

    data: Pointer
    offsets: tuple[Index, ...]


@kernel
def numbers_of(a: RowStarts, i: int) -> Pointer:
    """Past the end, the last row stands in."""
    return a.data + a.starts[min(i, a.rows - 1)]


@formula
def panels_of(shape: TileShape) -> TileShape:
    """One row of C, as a tile with a row for each of the neighbouring panels of B that it spans."""
    return TileShape(VECTORS // shape.vectors, shape.vectors, shape.lanes)


@formula
def plus_multiple(sums: Vector, factor: Index, b_row: Vector) -> Vector:
    return multiply_add(factor, b_row, sums)


@kernel
def nonzero_bits(numbers: Pointer, count: int) -> int:
    """Bit k tells whether numbers[k] is not zero, for up to `STRETCH` of them."""
    bits = 0
    for k in range(0, STRETCH, lanes(numbers)):
        bits |= lane_bits(load(numbers + k, count - k) != 0) << k
    return bits


@kernel
def fetch(numbers: Pointer, count: int) -> None:
    for k in range(0, count, one_line(numbers).width):
        prefetch(numbers + k)


@kernel
def nonzero_share(a: Left, size: Extents) -> float:
    """Of a few rows."""
    count = 0
    for sample in range(SAMPLED_ROWS):
        row = a.data + (offset_of(a.rows, sample * size.rows // SAMPLED_ROWS) + offset_of(a.columns, 0))
        for k in range(0, size.depth, STRETCH):
            count += count_bits(nonzero_bits(row + k, size.depth - k))
    return count / (SAMPLED_ROWS * size.depth)


@kernel
def line_up(wide: TileShape, b: Panels, count: int, lines: Pointer) -> int:
    """Copies `count` rows of B to `lines`, where one pointer reaches a whole row.

    Returns a bit for each if any is not finite, for 0 × ∞ is NaN and must show. Otherwise none.
    """
    spoiled = zeros(wide, b.data)
    for k in range(count):
        row = load_tile(wide, b.data + k * wide.width, b.offsets)
        store_tile(lines + k * wide.rows * wide.width, strided(wide, wide.width), row)
        spoiled = plus_multiple(spoiled, 0.0, row)
    return (2 << (count - 1)) - 1 if lane_sum(spoiled) != 0 else 0


@kernel
def add_stretch(
    wide: TileShape,
    a: RowStarts,
    b: Panels,
    lines: Pointer,
    partial: Pointer,
    count: int,
    resumed: int,
    errands: Pointer,
) -> None:
    """partial[i] += Σₖ A[i, k]·B[k], for `count` terms. Unless `resumed`, it starts from zeros."""
    own, span = strided(wide, wide.width), wide.rows * wide.width
    forced = line_up(wide, b, count, lines)
    next_bits = nonzero_bits(numbers_of(a, 0), count)
    wanted, pace = take_errand(errands, a.rows * ERRAND_STEPS, count * span // ERRAND_STEPS)
    for i in range(a.rows):
        for _ in range(ERRAND_STEPS):
            prefetch_far(wanted)
            wanted += pace
        bits = next_bits | forced
        # The end of a row's loop cannot be foreseen, so the next row's start must be ready by then.
        next_bits = nonzero_bits(numbers_of(a, i + 1), count)
        fetch(numbers_of(a, i + ROWS_AHEAD), STRETCH)
        fetch(partial + (i + 2) * span, span)
        numbers = numbers_of(a, i)
        sums = load_tile(wide, partial + i * span, own) if resumed else zeros(wide, partial)
        while bits:
            k = lowest_bit(bits)
            bits &= bits - 1
            sums = plus_multiple(sums, numbers[k], load_tile(wide, opaque(lines + k * span), own))
            do_not_unroll()
        store_tile(partial + i * span, own, sums)


@kernel
def multiply_nonzeros(
    shape: TileShape, a: Left, b: Right, c: Result, size: Extents, finish: Finish, errands: Pointer, partial: Pointer
) -> None:
    wide = panels_of(shape)
    span, most_rows = wide.rows * wide.width, even_step(size.rows, MOST_ROWS, 1)
    lines = local(STRETCH * span, partial)
    for left in range(0, size.columns, span):
        right = min(left + span, size.columns)
        panels = strided(wide, shape.width * b.spread, -((left - right) // shape.width))
        for top in range(0, size.depth, size.depth_block):
            bottom = min(top + size.depth_block, size.depth)
            stretch = even_step(bottom - top, STRETCH, 1)
            for first in range(0, size.rows, most_rows):
                rows = min(most_rows, size.rows - first)
                for k in range(top, bottom, stretch):
                    own_a = RowStarts(a.data + offset_of(a.columns, k), a.rows + first, rows)
                    own_b = Panels(b.data + (k * b.stride + left * b.spread), panels)
                    add_stretch(wide, own_a, own_b, lines, partial, min(stretch, bottom - k), k - top, errands)
                for row in range(0, rows, shape.rows):
                    c_rows = look_up(shape, c.rows + first, row, rows)
                    for j in range(left, right, shape.width):
                        sums = load_tile(shape, partial + (row * span + j - left), strided(shape, span, rows - row))
                        if c.accumulate or top:
                            sums = plus_tile(sums, c.data + j, c_rows, right - j)
                        if bottom == size.depth:
                            sums = finished(sums, finish, j, j, c_rows, right - j)
                        store_tile(c.data + j, c_rows, sums, right - j)


@kernel
def multiply_skipping(
    shape: TileShape,
    a: Left,
    b: Right,
    c: Result,
    size: Extents,
    finish: Finish,
    errands: Pointer,
    partial: Pointer,
    most_share: float,
    room: Room | None,
) -> None:
    """As `multiply`, for one group, a packed B, and tables of rows, each of which is contiguous.

    It skips zeros if at most this share of A is not zero. `partial` is room for `MOST_ROWS` × `VECTORS` vectors.
    Otherwise, if it has `room`, it is `multiply_mixed`.
    """
    if nonzero_share(a, size) <= most_share:
        multiply_nonzeros(shape, a, b, c, size, finish, errands, partial)
    elif room is None:
        multiply(shape, a, b, c, size, finish, errands)
    else:
        multiply_mixed(shape, a, b, c, size, finish, errands, room)


footprint(multiply_skipping)(FOOTPRINTS[multiply])
