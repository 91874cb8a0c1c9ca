"""Addresses that move through an inner loop at one instruction a step.

Each instruction beside the multiply-adds costs time on a core that starts four in a cycle, or that two threads share.
"""

from typing import NamedTuple

from fastbp.simd.bridge import Index, Pointer, formula
from fastbp.simd.memory import address_of, pointer_at
from fastbp.simd.system import opaque
from fastbp.simd.values import Address, Static


class FixedStride(int, Static):
    """A stride that a kernel is compiled for. It takes no register, for it is part of each instruction."""

    def __repr__(self) -> str:
        return f"FixedStride({int(self)})"


class Cursor(NamedTuple):
    """The `pointer` moves through the data or, if there is a `base`, through a table of offsets from that."""

    pointer: Pointer
    stride_bytes: Index
    base: Pointer = None


@formula
def cursor_at(base: Pointer, axis: Pointer, position: Index) -> Cursor:
    """On an axis that is either a table of offsets or one stride."""
    if isinstance(axis, Address):
        return Cursor(axis + position, axis.dtype.itemsize, opaque(base))
    return Cursor(base + axis * position, opaque(axis * base.dtype.itemsize))


@formula
def address_after(cursor: Cursor, steps: Index) -> Index:
    """Where the cursor itself will then be. A loop that ends there needs no counter."""
    return address_of(cursor.pointer) + cursor.stride_bytes * steps


@formula
def place_after(cursor: Cursor, steps: Index) -> Pointer:
    """The data that it will then point to."""
    pointer = pointer_at(address_after(cursor, steps), cursor.pointer)
    return pointer if cursor.base is None else cursor.base + pointer[0]


@formula
def advanced(cursor: Cursor) -> Cursor:
    return cursor._replace(pointer=opaque(pointer_at(address_after(cursor, 1), cursor.pointer)))


@formula
def from_last(axis: Pointer, offsets: tuple[Index, ...]) -> tuple[Index, ...]:
    """The distances of these offsets along an axis from the last, which saves the register of that one."""
    distances = [offset - offsets[-1] for offset in offsets[:-1]]
    return *(distances if isinstance(axis, FixedStride) else map(opaque, distances)), 0
