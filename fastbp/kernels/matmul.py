"""The one matrix product, behind all three passes of dense and convolutional layers, and its packing.

A's element (i, k) lies at `rows[i] + columns[k]`, for two tables of offsets. That covers a plain matrix, φ(x) of a
padded image (where row p starts, plus where kernel offset and channel q lies from there), and, with the tables
swapped, the transpose of either. So neither φ(x) nor a transpose is ever stored.
"""

import itertools
import operator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from fastbp.kernels.activations import Elementwise, apply, times_slope
from fastbp.runtime.compiler import kernel
from fastbp.runtime.fetching import LIST_WORDS, is_done, list_errand, pace_of, take_errand
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.cursors import Cursor, address_after, advanced, cursor_at, from_last, place_after
from fastbp.simd.functions import multiply_add
from fastbp.simd.memory import (
    address_of,
    combine_with,
    inside_or,
    lanes,
    load,
    load_like,
    load_tile,
    local,
    look_up,
    prefetch,
    prefetch_far,
    rows_at,
    square_tile,
    store,
    store_tile,
    strided,
    transposed,
    unless_null,
    zeros,
)
from fastbp.simd.pairs import multiply_add_pairs
from fastbp.simd.system import finish_first, opaque
from fastbp.simd.values import Tile, TileShape

AHEAD = 8  # terms by which a product fetches A ahead
PACKED_ROWS = 8  # that `pack` reads side by side, while it fetches the next
PACKED_AHEAD = 64  # numbers by which `pack_transposed` fetches ahead


@dataclass(frozen=True)
class Depthwise(TileShape):
    """A tile in which column j multiplies its own channel of A: C[i, j] = Σₖ A[i, k, j]·B[k, j]."""


class Left(NamedTuple):
    """A[g, i, k] = data[g·step + rows[i] + columns[k]].

    Here and in `Result`, a stride may stand for a table. That is faster, but then rows are used in whole tiles.
    """

    data: Pointer
    rows: Pointer
    columns: Pointer
    step: Index = 0
    fetches: Index = None  # 1 if columns lie far apart; their table must then reach `AHEAD` further


class Right(NamedTuple):
    """B[g, k, j] = data[g·step + k·stride + (j − j % width)·spread + j % width], for a tile `width` wide.

    A row-major matrix has spread 1; packed panels have stride `width` and spread `depth`. To take only some
    rows, a table of their offsets may stand for the stride.
    """

    data: Pointer
    stride: Index
    spread: Index = 1
    step: Index = 0
    may_overrun: Index = 1  # None if memory ends with the last column, which takes a kernel of its own


class Units(NamedTuple):
    """For operands that are pairs of 16-bit integers: what 1 stands for in each row of A, and in each column of B."""

    rows: Pointer
    columns: Pointer


class Result(NamedTuple):
    """C[g, i, j] = data[g·step + rows[i] + j]"""

    data: Pointer
    rows: Pointer
    step: Index = 0
    accumulate: Index = 0
    units: Units | None = None


class Extents(NamedTuple):
    groups: Index
    rows: Index
    columns: Index
    depth: Index
    depth_block: int  # sums go to memory after this many terms, which bounds the rounding error
    column_block: int  # a block of B, depth_block × column_block, stays in the core's cache while the rows go by
    next_group: tuple[int, int, int] = (0, 0, 0)  # numbers of its A, B and C to fetch, where they are not in cache
    top: Index = 0  # with `bottom`, the terms that this call adds, if others add the rest
    bottom: Index = 2**62


class Finish(NamedTuple):
    """What happens to sums on their way out of the registers: f(C + bias), or C ⊙ f(saved) if there is `saved`."""

    bias: Pointer = None  # one for each column; null costs a branch, and None a kernel of its own
    function: Elementwise | None = None
    saved: Pointer = None  # laid out as C


@formula
def row_of(b: Right, like: Vector, start: Pointer, count: Index) -> Vector:
    return load_like(like, start, count if b.may_overrun is None else None)


@formula
def channels_from(shape: TileShape, a: Pointer, column: Index) -> Pointer:
    """Only a depthwise tile's part of A depends on its columns."""
    return a + column if isinstance(shape, Depthwise) else a


@formula
def add_outer(shape: TileShape, sums: Vector, a: Pointer, a_rows: tuple[Index, ...], b_row: Vector) -> Vector:
    """The micro-kernel's one step: sums[i, j] + a[a_rows[i]]·b_row[j]."""
    new_rows, add = [], multiply_add if sums.dtype.kind == "f" else multiply_add_pairs
    for offset, row in zip(a_rows, sums.split(), strict=True):
        factor = load_like(row, opaque(a + offset)) if isinstance(shape, Depthwise) else a[offset]
        new_rows.append(add(factor, b_row, row))
        finish_first(new_rows[-1])
    return Tile.stack(new_rows)


@formula
def fetch_ahead(a: Left, column: Cursor) -> None:
    if a.fetches is not None:
        prefetch(place_after(column, AHEAD))


@formula
def fetch_tile(shape: TileShape, base: Pointer, rows: tuple[Index, ...]) -> None:
    for row, column in itertools.product(rows, range(0, shape.width, 64 // base.dtype.itemsize)):
        prefetch(base + row + column)


@formula
def in_floats(sums: Vector, units: Units | None, row: Index, rows: Index, column: Index) -> Vector:
    """For a tile from this row, of `rows`, and this column."""
    if units is None:
        return sums
    own_rows, columns = rows_at(sums.shape, 1, row, rows), load_like(sums, units.columns + column)
    pairs = zip(sums.astype(columns.dtype).split(), own_rows, strict=True)
    return Tile.stack([line * units.rows[number] * columns for line, number in pairs])


@formula
def moved(finish: Finish, start: Index) -> Finish:
    """For the part of C from this column on. A null bias stays null."""
    bias = None if finish.bias is None else inside_or(0, address_of(finish.bias), finish.bias + start, finish.bias)
    return Finish(bias, finish.function, None if finish.saved is None else finish.saved + start)


@formula
def plus_tile(sums: Vector, base: Pointer, rows: tuple[Index, ...], count: Index) -> Vector:
    return combine_with(sums, operator.add, base, rows, count)


@formula
def finished(
    sums: Vector, finish: Finish, column: Index, start: Index, rows: tuple[Index, ...], count: Index
) -> Vector:
    """The bias and activation, or the Hadamard step, of a tile from this column, whose rows go to start + rows[i]."""
    if finish.bias is not None:
        sums = unless_null(finish.bias, sums, lambda: sums + load_like(sums, finish.bias + column, count))
    if finish.saved is None or (slope := finish.function) is None:
        return apply(finish.function, sums)
    return combine_with(sums, lambda delta, saved: times_slope(delta, slope, saved), finish.saved + start, rows, count)


@kernel
def even_step(count: int, most: int, grain: int) -> int:
    """The size of the fewest equal pieces of at most this size, which like `most` is a multiple of the grain."""
    pieces = max(1, -(-count // most))
    return max(1, -(-count // (pieces * grain))) * grain


@kernel
def list_next_group(urgent: Pointer, a: Left, b: Right, c: Result, size: Extents, group: int) -> None:
    a_count, b_count, c_count = size.next_group
    if a_count + b_count + c_count and group < size.groups:
        itemsize = address_of(c.data + 1) - address_of(c.data)
        pace = pace_of((a_count + b_count + c_count) * itemsize, size.rows * size.columns * size.depth)
        list_errand(urgent, 0, address_of(b.data + group * b.step), b_count * itemsize, pace)
        list_errand(urgent, 1, address_of(a.data + group * a.step), a_count * itemsize, pace)
        list_errand(urgent, 2, address_of(c.data + group * c.step), c_count * itemsize, pace)


@kernel
def multiply(shape: TileShape, a: Left, b: Right, c: Result, size: Extents, finish: Finish, errands: Pointer) -> None:
    """C = finish(A·B), or finish(C + A·B), for each group. A is (rows, depth) and B is (depth, columns).

    B's rows are read in whole tiles, so memory must be readable that far if it `may_overrun`.
    """
    urgent, last = local(LIST_WORDS, errands), min(size.depth, size.bottom)
    list_errand(urgent, 0, 0, 0, 0)
    for group in range(size.groups):
        list_next_group(urgent, a, b, c, size, group + 1)
        for first in range(0, size.columns, size.column_block):
            for top in range(size.top, max(last, 1), size.depth_block):
                bottom = min(top + size.depth_block, last)
                for row in range(0, size.rows, shape.rows):
                    a_rows = look_up(shape, a.rows, row, size.rows)
                    last_row, distances = a.data + (group * a.step + a_rows[-1]), from_last(a.rows, a_rows)
                    c_rows = look_up(shape, c.rows, row, size.rows)
                    for left in range(first, min(first + size.column_block, size.columns), shape.width):
                        panel = b.data + (group * b.step + left * b.spread)
                        start, count = group * c.step + left, size.columns - left
                        if bottom - top >= 32:  # long enough for C's tile to arrive
                            fetch_tile(shape, c.data + start, c_rows)
                        sums = zeros(shape, b.data)
                        first_list = errands if is_done(urgent) else urgent
                        wanted, pace = take_errand(first_list, bottom - top, shape.rows * shape.width)
                        a_column = cursor_at(channels_from(shape, last_row, left), a.columns, top)
                        b_row = cursor_at(panel, b.stride, top)
                        end = address_after(a_column, bottom - top)
                        while address_after(a_column, 0) != end:
                            fetch_ahead(a, a_column)
                            prefetch_far(wanted)
                            factors = row_of(b, sums, place_after(b_row, 0), count)
                            sums = add_outer(shape, sums, place_after(a_column, 0), distances, factors)
                            a_column, b_row, wanted = advanced(a_column), advanced(b_row), opaque(wanted + pace)
                        results = in_floats(sums, c.units, row, size.rows, left)
                        if c.accumulate or top:
                            results = plus_tile(results, c.data + start, c_rows, count)
                        if bottom == size.depth:
                            results = finished(results, finish, start, start, c_rows, count)
                        store_tile(c.data + start, c_rows, results, count)


def _panels(columns: Index, width: int, spread: int) -> list[Along | int]:
    """One row of each panel that holds any of these columns."""
    return [Along(columns, width * spread, grain=width), width]


@footprint(multiply)
def _(shape: TileShape, a: Left, b: Right, c: Result, size: Extents, finish: Finish, *_: Any) -> Accesses:
    a_axes = Along(size.groups, a.step), Along(size.rows, a.rows), Along(size.depth, a.columns)
    yield reads(a.data, *a_axes, size.columns if isinstance(shape, Depthwise) else 1)
    b_columns = [size.columns] if b.spread == 1 else _panels(size.columns, shape.width, b.spread)
    yield reads(b.data, Along(size.groups, b.step), Along(size.depth, b.stride), *b_columns)
    c_axes = Along(size.groups, c.step), Along(size.rows, c.rows), size.columns
    yield reads(finish.bias, Along(size.groups, c.step), size.columns)
    yield reads(finish.saved, *c_axes)
    yield writes(c.data, *c_axes, adding=c.accumulate)


class Packing(NamedTuple):
    """Pieces of `depth` × `columns` go from source + offsets[2n] to panels + offsets[2n + 1]."""

    pieces: int
    offsets: Pointer
    depth: Index
    columns: Index
    stride: int  # between the source's rows
    width: int  # of a panel; for `pack`, a whole number of vectors
    spread: int  # the depth of a whole panel


@kernel
def pack(source: Pointer, panels: Pointer, p: Packing) -> None:
    """Copies B[k, j] = source[k·stride + j] into panels, so that the micro-kernel reads it in order."""
    for piece in range(p.pieces):
        rows, target = source + p.offsets[2 * piece], panels + p.offsets[2 * piece + 1]
        for top in range(0, p.depth, PACKED_ROWS):
            for left in range(0, p.columns, p.width):
                for j in range(left, left + p.width, lanes(source)):
                    for k in range(top, min(top + PACKED_ROWS, p.depth)):
                        prefetch(rows + ((k + PACKED_ROWS) * p.stride + j))
                        vector = load(rows + (k * p.stride + j), p.columns - j)
                        store(target + (left * p.spread + k * p.width + j - left), vector)


@kernel
def pack_transposed(source: Pointer, panels: Pointer, p: Packing) -> None:
    """As `pack`, with B[k, j] = source[j·stride + k]."""
    square = square_tile(source)
    for piece in range(p.pieces):
        rows, target = source + p.offsets[2 * piece], panels + p.offsets[2 * piece + 1]
        for left in range(0, p.columns, p.width):
            for j in range(left, left + p.width, square.rows):
                first = min(j, p.columns - 1)  # columns past the end are never used, so any real one will do
                j_rows = strided(square, p.stride, p.columns - first)
                for top in range(0, p.depth, square.rows):
                    k_rows = strided(square, p.width, p.depth - top)
                    ahead = top + PACKED_AHEAD  # along the same rows, and then along the next ones
                    ahead += square.rows * p.stride - p.depth if ahead >= p.depth else 0
                    fetch_tile(square, rows + (first * p.stride + ahead), j_rows)
                    tile = transposed(load_tile(square, rows + (first * p.stride + top), j_rows, p.depth - top))
                    store_tile(target + (left * p.spread + top * p.width + j - left), k_rows, tile, left + p.width - j)


def _packing_accesses(is_transposed: bool, source: Pointer, panels: Pointer, p: Packing) -> Accesses:
    sources, targets = p.offsets.reshape(-1, 2).T
    lines, length = (p.columns, p.depth) if is_transposed else (p.depth, p.columns)
    yield reads(source, Along(p.pieces, sources), Along(lines, p.stride), length)
    yield writes(panels, Along(p.pieces, targets), Along(p.depth, p.width), *_panels(p.columns, p.width, p.spread))


footprint(pack)(partial(_packing_accesses, False))
footprint(pack_transposed)(partial(_packing_accesses, True))
