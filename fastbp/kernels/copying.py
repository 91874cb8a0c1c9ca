"""Kernels that move numbers without arithmetic."""

from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, updates, writes
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.memory import is_null, lanes, load, load_like, splat, store
from fastbp.simd.system import do_not_unroll


@kernel
def fill_zeros(target: Pointer, count: int) -> None:
    for i in range(0, count, lanes(target)):
        store(target + i, splat(0, target), count - i)
        do_not_unroll()


@kernel
def copy(source: Pointer, target: Pointer, count: int) -> None:
    """target[i] = source[i], converted to the target's type."""
    for i in range(0, count, lanes(target)):
        store(target + i, load_like(splat(0, target), source + i, count - i), count - i)
        do_not_unroll()


@footprint(copy)
def _(source: Pointer, target: Pointer, count: Index) -> Accesses:
    yield reads(source, count)
    yield writes(target, count)


@kernel
def copy_columns(source: Pointer, source_stride: int, target: Pointer, stride: int, rows: int, columns: int) -> None:
    """target[i·stride + j] = source[i·source_stride + j]"""
    if columns <= 4:  # number by number is faster than a vector in pieces
        for j in range(columns):
            for i in range(rows):
                target[i * stride + j] = source[i * source_stride + j]
        return
    for i in range(rows):
        for j in range(0, columns, lanes(target)):
            store(target + (i * stride + j), load(source + (i * source_stride + j), columns - j), columns - j)
            do_not_unroll()


@footprint(copy_columns)
def _(source: Pointer, source_stride: int, target: Pointer, stride: int, rows: Index, columns: int) -> Accesses:
    yield reads(source, Along(rows, source_stride), columns)
    yield writes(target, Along(rows, stride), columns)


@kernel
def gather(source: Pointer, order: Pointer, first: int, target: Pointer, rows: int, size: int) -> None:
    """target[i] = source[order[first + i]], or source[first + i] if `order` is null, for rows of `size`."""
    runs, run = (1, rows * size) if is_null(order) else (rows, size)
    for i in range(runs):
        copy(source + (first if is_null(order) else order[first + i]) * size, target + i * size, run)


@footprint(gather)
def _(source: Pointer, order: Pointer, first: Index, target: Pointer, rows: Index, size: int) -> Accesses:
    yield reads(source, Along(rows, size, first), size)  # or other rows, of an array that no call writes
    yield writes(target, rows * size)


@kernel
def count_up(counters: Pointer, increments: Pointer, count: int) -> None:
    for i in range(count):
        counters[i] += increments[i]
        do_not_unroll()


@footprint(count_up)
def _(counters: Pointer, increments: Pointer, count: int) -> Accesses:
    yield updates(counters, count)
