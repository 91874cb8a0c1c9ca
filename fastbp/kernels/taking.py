"""`np.take_along_axis`, and its adjoint. Each row is one line along the axis."""

from typing import NamedTuple

from fastbp.kernels.expressions import RowRange, Rowwise, row_start, rows_of
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.runtime.runner import Fault, report_fault
from fastbp.simd.bridge import Index


class Lines(NamedTuple):
    """Each row starts a line of `length` elements that lie `stride` apart."""

    starts: Rowwise
    length: int
    stride: int


def _elements(lines: Lines, rows: RowRange) -> tuple[Along, Along]:
    return rows_of(lines.starts, rows), Along(lines.length, lines.stride)


@kernel
def position(index: Index, length: int) -> int:
    """Counted from the end if it is negative, as in NumPy. −1 if it is no whole number, or out of range."""
    if not (-length <= index < length and int(index) == index):
        return -1
    return int(index) + length if index < 0 else int(index)


@kernel
def take_along(x: Lines, indices: Lines, out: Lines, rows: RowRange, fault: Fault) -> None:
    """out[row, k] = x[row, indices[row, k]]. A bad index is a fault."""
    for number in range(rows.first, rows.first + rows.count):
        sample, row = number // rows.per_sample, number % rows.per_sample
        source, target = row_start(x.starts, sample, row), row_start(out.starts, sample, row)
        for k in range(indices.length):
            place = position(row_start(indices.starts, sample, row)[k * indices.stride], x.length)
            if place < 0:
                report_fault(fault)
            target[k * out.stride] = source[max(place, 0) * x.stride]


@footprint(take_along)
def _(x: Lines, indices: Lines, out: Lines, rows: RowRange, fault: Fault) -> Accesses:
    yield from (reads(lines.starts.data, *_elements(lines, rows)) for lines in (x, indices))
    yield writes(out.starts.data, *_elements(out, rows))


@kernel
def add_along(delta: Lines, indices: Lines, out: Lines, rows: RowRange) -> None:
    """out[row, j] = Σ δ[row, k], over the k with indices[row, k] = j."""
    for number in range(rows.first, rows.first + rows.count):
        sample, row = number // rows.per_sample, number % rows.per_sample
        source, target = row_start(delta.starts, sample, row), row_start(out.starts, sample, row)
        for j in range(out.length):
            target[j * out.stride] = 0
        for k in range(indices.length):
            place = position(row_start(indices.starts, sample, row)[k * indices.stride], out.length)
            target[max(place, 0) * out.stride] += source[k * delta.stride]


@footprint(add_along)
def _(delta: Lines, indices: Lines, out: Lines, rows: RowRange) -> Accesses:
    yield from (reads(lines.starts.data, *_elements(lines, rows)) for lines in (delta, indices))
    yield writes(out.starts.data, *_elements(out, rows))
