"""Embeddings: looking rows up in a table, and the gradient and update of just those rows.

A table's *marks* have one bit for each row. A row whose bit is clear has a gradient of zeros.
"""

import math
from typing import NamedTuple

from fastbp.kernels.copying import copy, fill_zeros
from fastbp.kernels.updates import Update, clip_factor
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, updates, writes
from fastbp.runtime.runner import Fault, report_fault
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.functions import lane_sum, lowest_bit
from fastbp.simd.memory import cast, is_null, lanes, load, one_line, prefetch, splat, store

MARKS = 64  # in a word
IDS_AHEAD = 8


class Rows(NamedTuple):
    """The rows from `first`, a multiple of `MARKS`, to `first + size` of a table that is so wide."""

    first: Index
    size: Index
    width: int
    marks: Pointer  # of the whole table; or null, and then every row counts as marked

    @property
    def elements(self) -> tuple[Along, int]:
        return Along(self.size, self.width, self.first), self.width

    def own_marks(self) -> Along:
        return Along(self.size, lambda row: row // MARKS, self.first)


@kernel
def is_id(number: Index, rows: int) -> bool:
    return 0 <= number < rows and int(number) == number


@kernel
def look_up(table: Pointer, rows: int, width: int, ids: Pointer, out: Pointer, count: int, fault: Fault) -> None:
    """out[i] = table[ids[i]], for a table of (rows, width). A bad id is a fault."""
    for i in range(count):
        coming = ids[min(i + IDS_AHEAD, count - 1)]
        if is_id(coming, rows):
            for j in range(0, width, one_line(table).width):
                prefetch(table + (int(coming) * width + j))
        if is_id(ids[i], rows):
            copy(table + int(ids[i]) * width, out + i * width, width)
        else:
            fill_zeros(out + i * width, width)
            report_fault(fault)


@footprint(look_up)
def _(table: Pointer, rows: int, width: int, ids: Pointer, out: Pointer, count: Index, fault: Fault) -> Accesses:
    yield reads(table, rows * width)
    yield reads(ids, count)
    yield writes(out, count * width)


@kernel
def next_marked(own: Rows, row: int) -> int:
    """The first marked row from this one on, or else one that lies past these rows."""
    while row < own.first + own.size:
        bits = own.marks[row // MARKS] >> row % MARKS
        if bits:
            return row + lowest_bit(bits)
        row += MARKS - row % MARKS
    return row


@kernel
def clear_rows(gradient: Pointer, own: Rows) -> None:
    """Makes these rows zeros, and leaves them unmarked."""
    if is_null(own.marks):
        fill_zeros(gradient + own.first * own.width, own.size * own.width)
        return
    row = next_marked(own, own.first)
    while row < own.first + own.size:
        fill_zeros(gradient + row * own.width, own.width)
        own.marks[row // MARKS] &= ~(1 << row % MARKS)
        row = next_marked(own, row + 1)


@footprint(clear_rows)
def _(gradient: Pointer, own: Rows) -> Accesses:
    yield writes(gradient, *own.elements)
    yield updates(own.marks, own.own_marks())


@kernel
def add_to_rows(delta: Pointer, ids: Pointer, count: int, fixed: int, gradient: Pointer, own: Rows) -> None:
    """gradient[r] += Σ δ[i] over the i with ids[i] = r, for these rows r but the `fixed` one. δ is (count, width)."""
    for i in range(count):
        if own.first <= ids[i] < own.first + own.size and ids[i] != fixed:
            row = int(ids[i])
            source, target = delta + i * own.width, gradient + row * own.width
            for j in range(0, own.width, lanes(delta)):
                store(target + j, load(target + j, own.width - j) + load(source + j, own.width - j), own.width - j)
            if not is_null(own.marks):
                own.marks[row // MARKS] |= 1 << row % MARKS


@footprint(add_to_rows)
def _(delta: Pointer, ids: Pointer, count: Index, fixed: int, gradient: Pointer, own: Rows) -> Accesses:
    yield reads(delta, count * own.width)
    yield reads(ids, count)
    yield updates(gradient, *own.elements)
    yield updates(own.marks, own.own_marks())


@kernel
def squared_norm_of_rows(gradient: Pointer, own: Rows, total: Pointer, fault: Fault) -> None:
    """total = Σ g² over the marked rows, in float64. It is a fault if that is not finite."""
    squares, row = cast(splat(0, gradient), total), next_marked(own, own.first)
    while row < own.first + own.size:
        for j in range(0, own.width, lanes(gradient)):
            value = cast(load(gradient + (row * own.width + j), own.width - j), total)
            squares += value * value
        row = next_marked(own, row + 1)
    total[0] = lane_sum(squares)
    if not math.isfinite(total[0]):
        report_fault(fault)


@footprint(squared_norm_of_rows)
def _(gradient: Pointer, own: Rows, total: Pointer, fault: Fault) -> Accesses:
    yield reads(gradient, *own.elements)
    yield reads(own.marks, own.own_marks())
    yield writes(total, 1)


@kernel
def descend_rows(update: Update, own: Rows) -> None:
    """w −= rate·g, in the marked rows of the table at which `update` points."""
    factor, rate = clip_factor(update), update.rate[0] * update.rate_scale
    row = next_marked(own, own.first)
    while row < own.first + own.size:
        for j in range(0, own.width, lanes(update.weights)):
            at, n = row * own.width + j, own.width - j
            store(update.weights + at, load(update.weights + at, n) - load(update.gradients + at, n) * factor * rate, n)
        row = next_marked(own, row + 1)


@footprint(descend_rows)
def _(update: Update, own: Rows) -> Accesses:
    yield reads(update.gradients, *own.elements)
    yield reads(own.marks, own.own_marks())
    yield reads(update.squares, update.norm_terms)
    yield updates(update.weights, *own.elements)
