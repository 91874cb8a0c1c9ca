"""Layer normalisation, along each row of a (rows, size) matrix."""

import math
from typing import NamedTuple

from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import lane_sum
from fastbp.simd.memory import lanes, load, load_like, one_line, only, store, zeros


class Standardising(NamedTuple):
    """x̂ = (x − origin − offset)·rescale for one row. Distances from its first number keep their digits."""

    origin: float
    offset: float
    rescale: float


@formula
def standardised(x: Vector, by: Standardising) -> Vector:
    return (x - by.origin - by.offset) * by.rescale


@kernel
def standardising(x: Pointer, size: int, eps: float) -> Standardising:
    """For mean 0 and variance 1. A line at a time makes several sums, which need not wait for each other."""
    line, whole = one_line(x), size - size % one_line(x).width
    total = squares = zeros(line, x)
    for j in range(0, whole, line.width):
        total += load_like(total, x + j) - x[0]
    offset = lane_sum(total + only(load_like(total, x + whole, size - whole) - x[0], size - whole)) / size
    for j in range(0, whole, line.width):
        centred = load_like(total, x + j) - x[0] - offset
        squares += centred * centred
    centred = only(load_like(total, x + whole, size - whole) - x[0] - offset, size - whole)
    return Standardising(x[0], offset, 1 / math.sqrt(lane_sum(squares + centred * centred) / size + eps))


class Standardised(NamedTuple):
    """x̂ of (rows, size), and each row's 1 / √(variance + ε)."""

    values: Pointer
    rescales: Pointer


@kernel
def layer_norm(
    x: Pointer, gamma: Pointer, beta: Pointer, y: Pointer, kept: Standardised | None, eps: float, rows: int, size: int
) -> None:
    """y = x̂·γ + β, where x̂ is x standardised row by row."""
    for row in range(rows):
        by = standardising(x + row * size, size, eps)
        if kept is not None:
            kept.rescales[row] = by.rescale
        for j in range(0, size, lanes(x)):
            at, n = row * size + j, size - j
            unit = standardised(load(x + at, n), by)
            value = unit * load(gamma + j, n) + load(beta + j, n)
            if kept is not None:
                store(kept.values + at, unit, n)
            store(y + at, value, n)


@footprint(layer_norm)
def _(
    x: Pointer, gamma: Pointer, beta: Pointer, y: Pointer, kept: Standardised | None, eps: float, rows: Index, size: int
) -> Accesses:
    yield reads(x, rows * size)
    yield from (reads(each, size) for each in (gamma, beta))
    yield writes(y, rows * size)
    if kept:
        yield writes(kept.values, rows * size)
        yield writes(kept.rescales, rows)


@kernel
def layer_norm_backward(delta: Pointer, kept: Standardised, gamma: Pointer, out: Pointer, rows: int, size: int) -> None:
    """∂x = (g − mean g − x̂·mean(g·x̂))·rescale, with g = δ·γ."""
    line = one_line(delta)
    for row in range(rows):
        plain = weighted = zeros(line, delta)
        for j in range(0, size, line.width):
            at, n = row * size + j, size - j
            scaled = load_like(plain, delta + at, n) * load_like(plain, gamma + j, n)
            plain, weighted = plain + scaled, weighted + scaled * load_like(plain, kept.values + at, n)
        mean, slope, rescale = lane_sum(plain) / size, lane_sum(weighted) / size, kept.rescales[row]
        for j in range(0, size, lanes(delta)):
            at, n = row * size + j, size - j
            centred = load(delta + at, n) * load(gamma + j, n) - mean
            store(out + at, (centred - load(kept.values + at, n) * slope) * rescale, n)


@footprint(layer_norm_backward)
def _(delta: Pointer, kept: Standardised, gamma: Pointer, out: Pointer, rows: Index, size: int) -> Accesses:
    yield from (reads(each, rows * size) for each in (delta, kept.values))
    yield reads(kept.rescales, rows)
    yield reads(gamma, size)
    yield writes(out, rows * size)
