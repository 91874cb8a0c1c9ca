"""Element-wise activations, each written once as f and f′, and the kernels that apply them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from numba import njit, prange

from fastbp.runtime.compiler import OPTIONS, kernel
from fastbp.runtime.runner import share
from fastbp.simd import functions
from fastbp.simd.bridge import Pointer, TileType, Vector, formula, rehearse
from fastbp.simd.functions import at_least, at_most, where
from fastbp.simd.memory import cast, lanes, load, load_like, store
from fastbp.simd.values import Shape, Static, Tile


@dataclass(frozen=True)
class Elementwise(Static):
    """A function of one tile that kernels are compiled with. Functions with the same instructions are equal."""

    digest: str
    function: Callable[[Vector], Vector] = field(compare=False, repr=False)

    @staticmethod
    def of(function: Callable[[Vector], Vector]) -> "Elementwise":
        def as_tile(x: Tile) -> Tile:
            y = function(x)
            return y.astype(x.dtype) if isinstance(y, Tile) else Tile.full(x.shape, y, x.dtype)

        kinds = [TileType(np.dtype(dtype), Shape(1, 1, 2)) for dtype in (np.float32, np.float64)]
        instructions = "".join(str(rehearse(as_tile, [kind])[1]) for kind in kinds)
        return Elementwise(hashlib.sha256(instructions.encode()).hexdigest()[:20], as_tile)


@dataclass(frozen=True)
class Nonlinearity:
    """f and f′. Where f′ follows from the output, backward needs nothing else; otherwise forward saves f′(z)."""

    value: Elementwise  # f(z)
    slope: Elementwise  # f′(z), from z
    saved_slope: Elementwise  # f′(z), from what forward saved
    saves_output: bool
    sign_suffices: bool = False  # `saved_slope` only asks whether what was saved is above 0

    @staticmethod
    def from_output(f: Callable[[Vector], Vector], slope: Callable[[Vector], Vector]) -> "Nonlinearity":
        return Nonlinearity(Elementwise.of(f), Elementwise.of(lambda z: slope(f(z))), Elementwise.of(slope), True)

    @staticmethod
    def from_input(f: Callable[[Vector], Vector], slope: Callable[[Vector], Vector]) -> "Nonlinearity":
        return Nonlinearity(Elementwise.of(f), Elementwise.of(slope), Elementwise.of(lambda saved: saved), False)


@cache
def relu() -> Nonlinearity:
    return replace(Nonlinearity.from_output(lambda z: at_least(z, 0), lambda a: a > 0), sign_suffices=True)


@cache
def leaky_relu(negative_slope: float) -> Nonlinearity:
    build = Nonlinearity.from_output if negative_slope >= 0 else Nonlinearity.from_input  # a has z's sign
    leaky = build(lambda z: where(z > 0, z, z * negative_slope), lambda a: where(a > 0, 1, negative_slope))
    return replace(leaky, sign_suffices=leaky.saves_output)


@cache
def sigmoid() -> Nonlinearity:
    return Nonlinearity.from_output(functions.sigmoid, lambda a: a * (1 - a))


@cache
def tanh() -> Nonlinearity:
    return Nonlinearity.from_output(functions.tanh, lambda a: 1 - a * a)


@cache
def elu(alpha: float) -> Nonlinearity:
    return Nonlinearity.from_output(
        lambda z: where(z > 0, z, alpha * functions.expm1(at_most(z, 0))), lambda a: where(a > 0, 1, a + alpha)
    )


@cache
def softplus(beta: float, threshold: float) -> Nonlinearity:
    return Nonlinearity.from_input(
        lambda z: where(beta * z > threshold, z, functions.softplus(beta * z) / beta),
        lambda z: where(beta * z > threshold, 1, functions.sigmoids(beta * z)[0]),
    )


def _gated(gate: Callable[[Vector], Vector], gate_slope: Callable[[Vector], Vector]) -> Nonlinearity:
    """f(z) = z·gate(z)"""
    return Nonlinearity.from_input(lambda z: z * gate(z), lambda z: gate(z) + z * gate_slope(z))


@cache
def silu() -> Nonlinearity:
    return _gated(functions.sigmoid, lambda z: functions.sigmoid(z) * (1 - functions.sigmoid(z)))


@cache
def gelu(approximate: str) -> Nonlinearity:
    if approximate == "none":
        return _gated(functions.normal_cdf, functions.normal_density)
    scale, cubic = 2 * (2 / np.pi) ** 0.5, 0.044715

    def gate(z: Vector) -> Vector:
        return functions.sigmoid(scale * (z + cubic * z**3))  # (1 + tanh u) / 2 = σ(2u)

    return _gated(gate, lambda z: gate(z) * (1 - gate(z)) * scale * (1 + 3 * cubic * z**2))


@formula
def apply(function: Elementwise | None, z: Vector) -> Vector:
    """Row by row, for a whole tile's intermediate values would not fit the registers."""
    return z if function is None else Tile.stack([function.function(row) for row in z.split()])


@formula
def times_slope(delta: Vector, slope: Elementwise, saved: Vector) -> Vector:
    """The Hadamard step on a tile: δ ⊙ f′."""
    return delta * slope.function(saved)


@kernel
def activate(
    z: Pointer,
    other: Pointer,
    f: Elementwise | None,
    a: Pointer,
    slope: Elementwise | None,
    slopes: Pointer,
    count: int,
) -> None:
    """a = f(z + other) and slopes = slope(z + other). All are (count,); `other`, `f` or `slope` may be None."""
    for i in range(0, count, lanes(z)):
        x = load(z + i, count - i)
        if other is not None:
            x += load(other + i, count - i)
        value = apply(f, x)
        if slope is not None:
            store(slopes + i, apply(slope, x), count - i)
        store(a + i, value, count - i)


@kernel
def hadamard(
    delta: Pointer, other: Pointer, saved: Pointer, slope: Elementwise | None, out: Pointer, count: int
) -> None:
    """out = (δ + other) ⊙ slope(saved), in one pass. All are (count,); `other` or `slope` may be None."""
    for i in range(0, count, lanes(delta)):
        x = load(delta + i, count - i)
        if other is not None:
            x += load(other + i, count - i)
        if slope is not None:
            x = times_slope(x, slope, cast(load_like(x, saved + i, count - i), delta))
        store(out + i, x, count - i)


@njit(parallel=True, nogil=True, **OPTIONS)
def parallel_hadamard(delta: Pointer, z: Pointer, out: Pointer, slope: Elementwise, size: int, parts: int) -> None:
    """out = δ ⊙ f′(z), on all cores."""
    for part in prange(parts):
        first, count = share(size, np.int64(part), parts)
        hadamard(delta + first, None, z + first, slope, out + first, count)
