"""The plan checker's inner loop. For each cell of memory, it keeps what the cell holds, and who last wrote and read it.

What a cell *holds* is which byte of which buffer, and for scratch memory also of which turn. So a read of something
that another buffer or chunk has overwritten shows, just as a read of something that was never written does.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from fastbp.runtime.footprints import HOLE

AXES = 4
ADDRESS, OFFSET, READS, FIRST_AXIS = range(4)  # an access's words. Each axis then has its first item and its count
WORDS = FIRST_AXIS + 2 * AXES
UNSHADOWED, KEPT, FRESH, SCRATCH = range(4)  # never written; valid from the start; not so; valid for one turn
HOLDS, WRITER, READER = range(3)
PARTS = 2048  # a writer or a reader is phase·PARTS + part
SEVERAL = PARTS - 1
FINE, UNWRITTEN, RACE, OUTSIDE = range(4)
FAULTS = "", "reads unwritten memory", "races with another part", "goes outside its array"


class Fixed(NamedTuple):
    """What is the same in every turn, of one access. Limits are in bytes."""

    kind: int
    region: int
    itemsize: int
    writes: int
    low: int
    high: int
    shadowed: int  # no call writes beyond this


class Axis(NamedTuple):
    stride: int
    table: int  # where it starts, or 0 if there is none
    length: int  # in items
    width: int  # offsets for each item
    grain: int


def new_cells(count: int) -> np.ndarray:
    return np.zeros((count + 1, 3), np.int64)


@njit
def _offsets(first: int, count: int, axis: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """An item that its table lacks gives an offset outside every array."""
    stride, table, length, width, grain = axis
    count = max(0, -(-count // grain))
    if not table:
        return (first + np.arange(count)) * stride
    if first < 0 or first + count > length:
        return np.full(min(count, 1), -(2**48))
    found = tables[table + first * width : table + (first + count) * width]
    return found[found != HOLE]


@njit
def _is_other(stamp: int, own: int) -> bool:
    return stamp != own and stamp // PARTS == own // PARTS


@njit
def _touch(
    cells: np.ndarray,
    cell: int,
    stamp: int,
    turn: int,
    words: np.ndarray,
    fixed: np.ndarray,
    steps: np.ndarray,
    start: int,
) -> int:
    kind, region, itemsize, writes, low, high, shadowed = fixed
    identity = (region + (turn << 24 if kind == SCRATCH else 0)) * 0x9E3779B97F4A7C1  # then the byte is added
    for step in steps:
        shift = (start + step) * itemsize
        byte = words[OFFSET] + shift
        if not low <= byte <= high - itemsize:
            return OUTSIDE
        if kind == UNSHADOWED or byte >= shadowed:
            continue
        first = (words[ADDRESS] + shift) // cell
        for index in range(first, first + max(1, itemsize // cell)):
            if _is_other(cells[index, WRITER], stamp) or (writes and _is_other(cells[index, READER], stamp)):
                return RACE
            if words[READS]:
                if kind != KEPT and cells[index, HOLDS] != identity + byte:
                    return UNWRITTEN
                is_second = _is_other(cells[index, READER], stamp)
                cells[index, READER] = stamp // PARTS * PARTS + SEVERAL if is_second else stamp
            if writes:
                cells[index, HOLDS] = identity + byte
                cells[index, WRITER] = stamp
    return FINE


@njit
def replay(
    cells: np.ndarray,
    cell: int,
    phase: int,
    earlier_turns: int,
    parts: np.ndarray,
    words: np.ndarray,
    fixed: np.ndarray,
    axes: np.ndarray,
    tables: np.ndarray,
) -> tuple[int, int, int]:
    """Goes through one loop, on cells of this many bytes. Returns the first fault, its turn and its access."""
    for turn in range(len(parts)):
        stamp = phase * PARTS + parts[turn]
        for access in range(len(fixed)):
            own = words[turn, access]
            along = [
                _offsets(own[FIRST_AXIS + 2 * n], own[FIRST_AXIS + 2 * n + 1], axes[access, n], tables)
                for n in range(AXES)
            ]
            last = AXES - 1 if len(along[AXES - 1]) != 1 else AXES - 2  # the inner loop should be long
            for i in along[0]:
                for j in along[1]:
                    for k in along[2 * AXES - 3 - last]:
                        fault = _touch(
                            cells, cell, stamp, earlier_turns + turn + 1, own, fixed[access], along[last], i + j + k
                        )
                        if fault:
                            return fault, turn, access
    return FINE, 0, 0
