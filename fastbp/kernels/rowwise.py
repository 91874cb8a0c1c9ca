"""Layers that work along each row of a (rows, size) matrix: layer normalisation and softmax."""

import math

from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Pointer, Vector
from fastbp.simd.functions import at_least, exp, lane_max, lane_sum, sqrt, where
from fastbp.simd.memory import lane_numbers, lanes, load, load_or, splat, store


@kernel
def standardise(x: Pointer, out: Pointer, size: int, eps: float) -> Vector:
    """out = (x − mean)·r for one row, with r = 1 / √(variance + ε). Returns r."""
    total = squares = splat(0, x)
    for j in range(0, size, lanes(x)):
        total += load_or(x + j, size - j, x[0]) - x[0]  # distances keep their digits where the mean is large
    offset = lane_sum(total) / size
    for j in range(0, size, lanes(x)):
        centred = where(lane_numbers(x) < size - j, load(x + j, size - j) - x[0] - offset, 0)
        squares += centred * centred
    rescale = 1 / sqrt(splat(lane_sum(squares) / size + eps, x))
    for j in range(0, size, lanes(x)):
        store(out + j, (load(x + j, size - j) - x[0] - offset) * rescale, size - j)
    return rescale


@kernel
def layer_norm(x: Pointer, gamma: Pointer, beta: Pointer, y: Pointer, eps: float, rows: int, size: int) -> None:
    """y = x̂·γ + β, where x̂ is x standardised row by row."""
    for row in range(0, rows * size, size):
        standardise(x + row, y + row, size, eps)
        for j in range(0, size, lanes(x)):
            n = size - j
            store(y + (row + j), load(y + (row + j), n) * load(gamma + j, n) + load(beta + j, n), n)


@kernel
def layer_norm_backward(
    delta: Pointer, x: Pointer, gamma: Pointer, out: Pointer, products: Pointer, eps: float, rows: int, size: int
) -> None:
    """∂x = (g − mean g − x̂·mean(g·x̂))·r with g = δ·γ, and products = δ·x̂, whose column sums are ∂γ."""
    for row in range(0, rows * size, size):
        rescale = standardise(x + row, out + row, size, eps)
        plain = weighted = splat(0, x)
        for j in range(0, size, lanes(x)):
            n = size - j
            value, unit = load(delta + (row + j), n), load(out + (row + j), n)
            store(products + (row + j), value * unit, n)
            plain, weighted = plain + value * load(gamma + j, n), weighted + value * load(gamma + j, n) * unit
        mean, slope = lane_sum(plain) / size, lane_sum(weighted) / size
        for j in range(0, size, lanes(x)):
            n = size - j
            scaled = load(delta + (row + j), n) * load(gamma + j, n)
            store(out + (row + j), (scaled - mean - load(out + (row + j), n) * slope) * rescale, n)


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
