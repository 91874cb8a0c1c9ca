"""Softmax and its logarithm, along each row of a (rows, size) matrix."""

import math

from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import FOOTPRINTS, Accesses, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer, Vector
from fastbp.simd.functions import at_least, exp, lane_max, lane_sum, log
from fastbp.simd.memory import lanes, load, load_or, splat, store


@kernel
def shifted_exponentials(z: Pointer, out: Pointer, size: int) -> tuple[Vector, Vector]:
    """out = exp(z − max z) for one row. Returns that maximum and Σ out, each in every lane."""
    largest, total = splat(-math.inf, z), splat(0, z)
    for j in range(0, size, lanes(z)):
        largest = at_least(largest, load_or(z + j, size - j, -math.inf))
    largest = splat(lane_max(largest), z)
    for j in range(0, size, lanes(z)):
        value = exp(load_or(z + j, size - j, -math.inf) - largest)
        store(out + j, value, size - j)
        total += value
    return largest, splat(lane_sum(total), z)


@kernel
def softmax(z: Pointer, s: Pointer, rows: int, size: int) -> None:
    """s = exp(z) / Σ exp(z)"""
    for row in range(0, rows * size, size):
        inverse = 1 / shifted_exponentials(z + row, s + row, size)[1]
        for j in range(0, size, lanes(z)):
            store(s + (row + j), load(s + (row + j), size - j) * inverse, size - j)


@footprint(softmax)
def _(z: Pointer, s: Pointer, rows: Index, size: int) -> Accesses:
    yield reads(z, rows * size)
    yield writes(s, rows * size)


@kernel
def softmax_backward(delta: Pointer, s: Pointer, out: Pointer, rows: int, size: int) -> None:
    """∂z = s ⊙ (δ − Σ δ·s)"""
    for row in range(0, rows * size, size):
        products = splat(0, s)
        for j in range(0, size, lanes(s)):
            products += load(delta + (row + j), size - j) * load(s + (row + j), size - j)
        total = lane_sum(products)
        for j in range(0, size, lanes(s)):
            n = size - j
            store(out + (row + j), load(s + (row + j), n) * (load(delta + (row + j), n) - total), n)


@footprint(softmax_backward)
def _(delta: Pointer, s: Pointer, out: Pointer, rows: Index, size: int) -> Accesses:
    yield from (reads(each, rows * size) for each in (delta, s))
    yield writes(out, rows * size)


@kernel
def log_softmax(z: Pointer, out: Pointer, rows: int, size: int) -> None:
    """out = z − log Σ exp(z)"""
    for row in range(0, rows * size, size):
        largest, total = shifted_exponentials(z + row, out + row, size)
        log_total = log(total)
        for j in range(0, size, lanes(z)):
            store(out + (row + j), load(z + (row + j), size - j) - largest - log_total, size - j)


@kernel
def log_softmax_backward(delta: Pointer, logarithms: Pointer, out: Pointer, rows: int, size: int) -> None:
    """∂z = δ − exp(logarithms)·Σ δ"""
    for row in range(0, rows * size, size):
        sums = splat(0, delta)
        for j in range(0, size, lanes(delta)):
            sums += load(delta + (row + j), size - j)
        total = lane_sum(sums)
        for j in range(0, size, lanes(delta)):
            n = size - j
            store(out + (row + j), load(delta + (row + j), n) - exp(load(logarithms + (row + j), n)) * total, n)


footprint(log_softmax)(FOOTPRINTS[softmax])
footprint(log_softmax_backward)(FOOTPRINTS[softmax_backward])
