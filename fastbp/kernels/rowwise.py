"""Layers that work along each row of a (rows, size) matrix: layer normalisation and softmax."""

import math
from typing import NamedTuple

from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Pointer, Vector, formula
from fastbp.simd.functions import at_least, exp, lane_max, lane_sum
from fastbp.simd.memory import lanes, load, load_like, load_or, one_line, only, splat, store, zeros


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
