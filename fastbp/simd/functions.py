"""Mathematical functions on tiles, accurate to a few units in the last place. NumPy's own names reach them too."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from fastbp.simd.bridge import Index, Vector, formula
from fastbp.simd.values import (
    BUILDER,
    INT32,
    INT64,
    Scalar,
    Tile,
    broadcast,
    call_llvm,
    lanewise,
    largest_shape,
    number_type,
    shuffle,
    type_suffix,
)

LN2_HIGH = 0.693145751953125  # short enough that its product with any exponent is exact
LN2_LOW = 1.4286068203094173e-06


def _builtin(name: str, *operands: Any) -> Tile:
    return lanewise(lambda *v: call_llvm(f"llvm.{name}.{type_suffix(v[0].type)}", v[0].type, *v), *operands)


def multiply_add(a: Any, b: Any, c: Any) -> Vector:
    return _builtin("fmuladd", a, b, c)


@formula
def sqrt(x: Vector) -> Vector:
    return _builtin("sqrt", x)


@formula
def where(mask: Vector, chosen: Any, otherwise: Any) -> Vector:
    operands = mask, chosen, otherwise
    dtype, shape = number_type(operands), largest_shape(operands)
    groups = zip(*broadcast([mask], mask.dtype, shape), *broadcast(operands[1:], dtype, shape), strict=True)
    return Tile([BUILDER.get().select(*group) for group in groups], dtype, shape.rows)


@formula
def at_least(x: Vector, low: Any) -> Vector:
    """max(x, low), and NaN where x is."""
    return where(x < low, low, x)


@formula
def larger_magnitude(a: Vector, b: Vector) -> Vector:
    """max(a, b), for numbers without a sign. With `at_least`, storing it over b would become a slow masked store."""
    bits = f"i{a.dtype.itemsize}"
    return _builtin("smax", a.view(bits), b.view(bits)).view(a.dtype)


def at_most(x: Vector, high: Any) -> Vector:
    return where(x > high, high, x)


@formula
def clip(x: Vector, low: Any, high: Any) -> Vector:
    x = x if low is None else at_least(x, low)
    return x if high is None else at_most(x, high)


def fold_lanes(combine: Callable[[Tile, Tile], Tile], x: Tile) -> Scalar:
    x = reduce(combine, [Tile([vector], x.dtype) for vector in x.vectors])
    while (half := x.shape.lanes // 2) > 0:
        vector = x.vectors[0]
        x = combine(*(Tile([shuffle(vector, vector, range(start, start + half))], x.dtype) for start in (0, half)))
    return Scalar(BUILDER.get().extract_element(x.vectors[0], INT32(0)), x.dtype)


@formula
def lane_sum(x: Vector) -> Index:
    return fold_lanes(operator.add, x)


@formula
def lane_max(x: Vector) -> Index:
    return fold_lanes(at_least, x)


@formula
def any_lane(mask: Vector) -> Index:
    builder, (vector,) = BUILDER.get(), mask.vectors
    bits = builder.bitcast(vector, ir.IntType(vector.type.count))
    return Scalar(builder.icmp_unsigned("!=", bits, bits.type(0)), np.dtype(bool))


@formula
def lane_bits(mask: Vector) -> Index:
    """Bit k is lane k of one vector."""
    builder = BUILDER.get()
    bits = builder.bitcast(mask.vectors[0], ir.IntType(mask.shape.lanes))
    return Scalar(builder.zext(bits, INT64), np.dtype(np.int64))


@formula
def lowest_bit(bits: Index) -> Index:
    """The number of the lowest bit that is set. One must be."""
    return Scalar(BUILDER.get().cttz(bits.value, ir.IntType(1)(1)), bits.dtype)


@formula
def count_bits(bits: Index) -> Index:
    return Scalar(BUILDER.get().ctpop(bits.value), bits.dtype)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Σ coefficients[i]·xⁱ"""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """(s, q) with exp(x) = s·(1 + q), s a power of two. Out of range, s is 0 or infinite."""
    info = np.finfo(x.dtype)
    bias = info.maxexp - 1
    x = clip(x, -bias * math.log(2), (bias + 1) * math.log(2))
    # Adding this constant rounds to a whole number, and leaves its biased form in the low bits.
    rounder = 1.5 * 2.0**info.nmant + bias
    rounded = multiply_add(x, math.log2(math.e), rounder)
    exponent = rounded - rounder
    rest = multiply_add(exponent, -LN2_LOW, multiply_add(exponent, -LN2_HIGH, x))
    taylor = [1 / math.factorial(n) for n in range(1, 8 if info.bits == 32 else 14)]
    return (rounded.view(f"u{x.dtype.itemsize}") << info.nmant).view(x.dtype), rest * polynomial(rest, taylor)


@formula
def exp(x: Vector) -> Vector:
    scale, excess = _split_exp(x)
    return scale * (1 + excess)


def _finite_expm1(x: Vector) -> Vector:
    scale, excess = _split_exp(x)
    return multiply_add(scale, excess, scale - 1)


def expm1(x: Vector) -> Vector:
    return where(x > 80, exp(x), _finite_expm1(x))


def tanh(x: Vector) -> Vector:
    grown = _finite_expm1(2 * at_most(x, 20))
    return grown / (grown + 2)


@formula
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


@formula
def log(x: Vector) -> Vector:
    info, bits = np.finfo(x.dtype), f"u{x.dtype.itemsize}"
    # x = 2ᵉ·m with m in [√½, √2), and log m = 2·atanh((m − 1) / (m + 1)).
    one, root_half = (int(np.array(number, x.dtype).view(bits)) for number in (1, math.sqrt(0.5)))
    moved = x.view(bits) + (one - root_half)
    exponent = (moved >> info.nmant).astype(np.int32).astype(x.dtype) - (info.maxexp - 1)
    mantissa = ((moved & (2**info.nmant - 1)) + root_half).view(x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = polynomial(ratio * ratio, [2 / n for n in range(1, 10 if info.bits == 32 else 22, 2)])
    result = multiply_add(exponent, math.log(2), ratio * series)
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, x * math.nan))


def sigmoids(x: Vector) -> tuple[Vector, Vector]:
    """σ(x) and σ(−x), from the one exponential that `softplus` needs too."""
    small = exp(-abs(x))
    large = 1 / (1 + small)
    return where(x < 0, small * large, large), where(x < 0, large, small * large)


def log1p(x: Vector) -> Vector:
    rounded = 1 + x
    return log(rounded) + where(abs(x) < 0.5, (x - (rounded - 1)) / rounded, 0)


@formula
def softplus(x: Vector) -> Vector:
    """log(1 + exp(x)), without overflow."""
    # For s ≤ 1, log(1 + s) = 2·atanh(s / (2 + s)), whose series converges quickly.
    small = exp(-abs(x))
    ratio = small / (2 + small)
    series = polynomial(ratio * ratio, [2 / n for n in range(1, 14 if x.dtype == np.float32 else 34, 2)])
    return multiply_add(ratio, series, at_least(x, 0))


@cache
def _normal_tail_fit(degree: int) -> list[float]:
    """A polynomial p with Φ(−x) = exp(−x²/2)·p(u) for x ≥ 0, in u = 8 / (4 + x) − 1."""

    def scaled_tail(u: np.ndarray) -> np.ndarray:
        return np.array([math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) for x in 8 / (u + 1) - 4])

    fit = np.polynomial.Chebyshev.interpolate(scaled_tail, degree, domain=[-0.75, 1])
    return fit.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


def normal_density(x: Vector) -> Vector:
    return exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))


def normal_cdf(x: Vector) -> Vector:
    fit = _normal_tail_fit(8 if x.dtype == np.float32 else 20)
    tail = exp(-0.5 * (x * x)) * polynomial(8 / (4 + abs(x)) - 1, fit)
    return where(x > 0, 1 - tail, tail)


def _power(x: Vector, exponent: Any) -> Vector:
    if isinstance(exponent, int) and 1 <= exponent <= 8:
        return math.prod([x] * (exponent - 1), start=x)
    return _builtin("pow", x, exponent)


def _tile_first(function: Callable[[Any, Any], Tile]) -> Callable[[Any, Any], Tile]:
    return lambda a, b: function(a, b) if isinstance(a, Tile) else function(b, a)


Tile.numpy_functions.update(
    {
        np.absolute: partial(_builtin, "fabs"),
        np.add: operator.add,
        np.clip: clip,
        np.cos: partial(_builtin, "cos"),
        np.divide: operator.truediv,
        np.exp: exp,
        np.expm1: expm1,
        np.log: log,
        np.log1p: log1p,
        np.maximum: _tile_first(at_least),
        np.minimum: _tile_first(at_most),
        np.multiply: operator.mul,
        np.negative: operator.neg,
        np.power: _power,
        np.sign: lambda x: where(x > 0, 1, where(x < 0, -1, x)),
        np.sin: partial(_builtin, "sin"),
        np.sqrt: sqrt,
        np.square: lambda x: x * x,
        np.subtract: operator.sub,
        np.tanh: tanh,
        np.where: where,
    }
)
