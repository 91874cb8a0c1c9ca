"""Kernels that measure the machine, for the profiler."""

import numpy as np

from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, footprint, writes
from fastbp.runtime.pool import serial
from fastbp.simd.bridge import Pointer
from fastbp.simd.memory import load_like, load_tile, store_tile, strided
from fastbp.simd.system import clock
from fastbp.simd.values import TileShape


@kernel
def multiply_adds(shape: TileShape, room: Pointer, repeats: int) -> None:
    """Does nothing but multiply and add in one tile, `repeats` times."""
    sums = load_tile(shape, room, strided(shape, shape.width))
    factor = load_like(sums, room)
    for _ in range(repeats):
        sums = sums * factor + factor
    store_tile(room, strided(shape, shape.width), sums)


@footprint(multiply_adds)
def _(shape: TileShape, room: Pointer, repeats: int) -> Accesses:
    yield writes(room, shape.rows * shape.width)  # whatever it finds there will do


@kernel
def _store_clock(ticks: Pointer) -> None:
    ticks[0] = clock()


def read_clock() -> int:
    """The clock by which the runner times calls."""
    ticks = np.zeros(1, np.int64)
    store_clock, words = serial(_store_clock, ticks)
    store_clock(words.tobytes())
    return int(ticks[0])
