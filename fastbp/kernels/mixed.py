"""A matrix product on 16-bit operands: blocks of A and B are rounded, and `matmul.multiply` takes the integers.

A row of A that is too wide for one scale takes that block in float32, and so do all rows if a column of B is.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fastbp.kernels.coarseness import add_emphasis, shortfall_across
from fastbp.kernels.copying import fill_zeros
from fastbp.kernels.matmul import (
    Extents,
    Finish,
    Left,
    Result,
    Right,
    Units,
    even_step,
    list_next_group,
    moved,
    multiply,
)
from fastbp.kernels.rounding import MOST_TERMS, WIDE, Lines, round_across, round_along, unit_for, words_for
from fastbp.runtime.compiler import kernel
from fastbp.runtime.fetching import LIST_WORDS, is_done, list_errand
from fastbp.runtime.footprints import FOOTPRINTS, footprint
from fastbp.simd.bridge import Pointer, formula
from fastbp.simd.memory import lanes, local, offset_of, one_line, store
from fastbp.simd.values import Static, TileShape

ROWS = 48  # of A that are rounded at a time: whole tiles, and whole cache lines
ROW_STRIDE = MOST_TERMS // 2 + 16  # in words, and no power of two
SPARE_ROWS = 2  # that `round_along` looks ahead


@dataclass(frozen=True)
class Order(Static):
    """Whether A is contiguous along its terms, or else across its rows. Either must hold for a cache line at a time."""

    is_along: int


class Room(NamedTuple):
    """For `ROWS` × `ROW_STRIDE` words of A; the words and units of so many columns of B; each term; and `COPY_ROOM`."""

    order: Order
    a: Pointer
    b: Pointer
    b_units: Pointer
    columns: int
    emphasis: Pointer
    copy: Pointer


class RowList(NamedTuple):
    """The offsets of some rows, in A and in C."""

    a: Pointer
    c: Pointer


@formula
def strip_of(shape: TileShape, like: Pointer) -> TileShape:
    """A row of a panel, or one cache line of it."""
    return TileShape(1, math.gcd(shape.vectors, one_line(like).vectors), shape.lanes)


@kernel
def round_right(shape: TileShape, b: Lines, spread: int, columns: int, room: Room) -> bool:
    """Makes panels of words, and the terms' emphasis. Returns whether no column is wide."""
    words, strip = words_for(b.bottom - b.top, b.data), strip_of(shape, b.data)
    fill_zeros(room.emphasis, 2 * words)
    for j in range(0, columns, strip.width):
        left = j - j % shape.width
        lines = Lines(b.data + (left * spread + j - left), b.terms, b.top, b.bottom)
        panel = room.b + (left * words + j - left)
        survey, copied = round_across(strip, lines, columns - j, room.copy, panel, shape.width)
        store(room.b_units + j, unit_for(survey, add_emphasis(copied, room.emphasis)))
        for column in range(j, min(j + strip.width, columns)):
            if room.b_units[column] == WIDE:
                return False
    return True


@kernel
def round_left(order: Order, a: Lines, starts: Pointer, rows: int, room: Room, places: Pointer, units: Pointer) -> int:
    """For the rows that begin at `starts`. Notes where each one's words begin, and its unit. Returns their stride."""
    step, line = lanes(a.data), one_line(a.data)
    if order.is_along:
        for i in range(rows):
            places[i] = i * ROW_STRIDE
        for i in range(0, rows, step):
            count, words = min(step, rows - i), room.a + places[i]
            store(units + i, round_along(a, starts + i, count, room.emphasis, room.copy, words, ROW_STRIDE))
        return 1
    for i in range(rows):
        places[i] = (i - i % line.width) * ROW_STRIDE + i % line.width
    for i in range(0, rows, line.width):
        lines = Lines(a.data + starts[i], a.terms, a.top, a.bottom)
        survey, copied = round_across(line, lines, rows - i, room.copy, room.a + places[i], line.width)
        store(units + i, unit_for(survey, shortfall_across(copied, room.emphasis)))
    return line.width


@kernel
def multiply_block(
    shape: TileShape, a: Left, b: Right, c: Result, size: Extents, finish: Finish, errands: Pointer, room: Room
) -> None:
    """For one group, the terms from `size.top` to `size.bottom`, and as many columns as there is room for."""
    top, bottom, words = size.top, size.bottom, words_for(size.bottom - size.top, a.data)
    has_words = round_right(shape, Lines(b.data, b.stride, top, bottom), b.spread, size.columns, room)
    narrow = RowList(local(ROWS, errands), local(ROWS, errands))
    wide = RowList(local(ROWS, errands), local(ROWS, errands))
    starts, units, stride = local(ROWS + SPARE_ROWS, errands), local(ROWS, c.data), 1
    for first in range(0, size.rows, ROWS):
        rows, count = min(ROWS, size.rows - first), 0
        for i in range(rows + SPARE_ROWS):
            starts[i] = offset_of(a.rows, min(first + i, size.rows - 1))
        if has_words:
            stride = round_left(room.order, Lines(a.data, a.columns, top, bottom), starts, rows, room, narrow.a, units)
        for i in range(rows):
            if has_words and units[i] != WIDE:
                narrow.a[count], narrow.c[count], units[count] = narrow.a[i], offset_of(c.rows, first + i), units[i]
                count += 1
            else:
                wide.a[i - count], wide.c[i - count] = starts[i], offset_of(c.rows, first + i)
        depth = words if bottom == size.depth else words + 1  # which tells `multiply` whether to finish
        multiply(
            shape,
            Left(room.a, narrow.a, stride, 0, None),
            Right(room.b, shape.width, words, 0, 1),
            Result(c.data, narrow.c, 0, c.accumulate or top, Units(units, room.b_units)),
            Extents(1, count, size.columns, depth, words, size.columns, (0, 0, 0), 0, words),
            finish,
            errands,
        )
        multiply(
            shape,
            Left(a.data, wide.a, a.columns, 0, a.fetches),
            b,
            Result(c.data, wide.c, 0, c.accumulate, None),
            Extents(1, rows - count, size.columns, size.depth, MOST_TERMS, size.columns, (0, 0, 0), top, bottom),
            finish,
            errands,
        )


@kernel
def multiply_mixed(
    shape: TileShape, a: Left, b: Right, c: Result, size: Extents, finish: Finish, errands: Pointer, room: Room
) -> None:
    """As `multiply`, for at least one term. Each result is within about 3e-4 of its usual size."""
    urgent, grain = local(LIST_WORDS, errands), 2 * lanes(a.data)
    list_errand(urgent, 0, 0, 0, 0)
    terms = even_step(size.depth, MOST_TERMS, grain)
    width = even_step(size.columns, room.columns, shape.width)
    in_words = Extents(size.groups, size.rows, size.columns, -(-size.depth // 2), 0, 0, size.next_group, 0, 0)
    for group in range(size.groups):
        list_next_group(urgent, a, b, c, in_words, group + 1)
        own_a = Left(a.data + group * a.step, a.rows, a.columns, 0, a.fetches)
        for left in range(0, size.columns, width):
            columns, start = min(width, size.columns - left), group * c.step + left
            own_b = Right(b.data + (group * b.step + left * b.spread), b.stride, b.spread, 0, b.may_overrun)
            own_c = Result(c.data + start, c.rows, 0, c.accumulate, None)
            for top in range(0, size.depth, terms):
                block = Extents(1, size.rows, columns, size.depth, 0, 0, (0, 0, 0), top, min(top + terms, size.depth))
                first_list = errands if is_done(urgent) else urgent
                multiply_block(shape, own_a, own_b, own_c, block, moved(finish, start), first_list, room)


footprint(multiply_mixed)(FOOTPRINTS[multiply])
