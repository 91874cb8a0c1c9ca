"""The transposition behind every change between channels first and channels last."""

from typing import NamedTuple

from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.memory import load_tile, offset_of, rows_at, square_tile, store_tile, transposed

STRIP = 16  # numbers that fill at least a cache line


class Stack(NamedTuple):
    """Matrices: stack[n, i, j] = data[n·step + i·stride + j]. A table of the rows' offsets may stand for the stride."""

    data: Pointer
    step: int
    stride: Index


@kernel
def transpose(source: Stack, target: Stack, count: int, rows: int, columns: int) -> None:
    """target[n, j, i] = source[n, i, j], for `count` matrices of (rows, columns).

    It goes along the longer axis in strips, so that the side with long rows moves in a few sequential streams.
    With three rows or columns at most, it copies each of those number by number.
    """
    square, is_tall = square_tile(source.data), rows > columns
    short, long = (columns, rows) if is_tall else (rows, columns)
    for n in range(count):
        if short <= 3:  # a tile would be mostly empty
            a, b = source.data + n * source.step, target.data + n * target.step
            for k in range(short):
                if is_tall:
                    for along in range(long):
                        b[offset_of(target.stride, k) + along] = a[offset_of(source.stride, along) + k]
                else:
                    for along in range(long):
                        b[offset_of(target.stride, along) + k] = a[offset_of(source.stride, k) + along]
            continue
        for strip in range(0, short, STRIP):
            for along in range(0, long, square.rows):
                for across in range(strip, min(strip + STRIP, short), square.rows):
                    i, j = (along, across) if is_tall else (across, along)
                    start = source.data + (n * source.step + j)
                    tile = transposed(load_tile(square, start, rows_at(square, source.stride, i, rows), columns - j))
                    start = target.data + (n * target.step + i)
                    store_tile(start, rows_at(square, target.stride, j, columns), tile, rows - i)


@footprint(transpose)
def _(source: Stack, target: Stack, count: Index, rows: Index, columns: Index) -> Accesses:
    yield reads(source.data, Along(count, source.step), Along(rows, source.stride), columns)
    yield writes(target.data, Along(count, target.step), Along(columns, target.stride), rows)
