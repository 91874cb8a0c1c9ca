"""What a kernel reads and writes. The scheduler derives barriers from that, and the plan checker its proof.

A kernel's *footprint* is a function of the kernel's own arguments that yields its accesses. Reads may be overstated.
Writes are exact.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastbp.runtime.symbols import Reference, reference
from fastbp.simd.bridge import Index, Pointer

HOLE = np.iinfo(np.int64).min  # in a table of offsets, stands for none


class Along(NamedTuple):
    """The offsets of `count` items from item `first` on.

    `offsets` is a stride, a table, or a function from an array of items to a row of offsets for each. With a `grain`,
    `count` is in numbers, of which that many make an item.
    """

    count: Index
    offsets: Any
    first: Index = 0
    grain: int = 1


class Access(NamedTuple):
    """The elements at `start` plus one offset from each axis. An axis that is a bare number is a contiguous run."""

    start: Reference
    axes: tuple[Along | Index, ...]
    reads: Index  # if not 0
    writes: bool


type Accesses = Iterator[Access]
FOOTPRINTS: dict[Callable[..., None], Callable[..., Accesses]] = {}


def _access(pointer: Pointer, axes: tuple[Any, ...], reads: Index, writes: bool) -> Access:
    return Access(reference(pointer) if isinstance(pointer, np.ndarray) else pointer, axes, reads, writes)


def reads(pointer: Pointer, *axes: Along | Index) -> Access:
    """The pointer may be None or null, here and below, and then nothing is touched."""
    return _access(pointer, axes, 1, False)


def writes(pointer: Pointer, *axes: Along | Index, adding: Index = 0) -> Access:
    """Where `adding` is not 0, it reads the elements first."""
    return _access(pointer, axes, adding, True)


def updates(pointer: Pointer, *axes: Along | Index) -> Access:
    return _access(pointer, axes, 1, True)


def footprint(kernel: Callable[..., None]) -> Callable[[Callable[..., Accesses]], None]:
    def register(function: Callable[..., Accesses]) -> None:
        FOOTPRINTS[kernel] = function

    return register


def accesses_of(kernel: Callable[..., None], arguments: tuple[Any, ...], hints: dict[str, Any]) -> list[Access]:
    found = FOOTPRINTS[kernel](*arguments, **hints)
    return [access for access in found if access.start is not None and not access.start.is_null]
