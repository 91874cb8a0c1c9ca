"""Element-wise activations, each written once as f and f′, and the Hadamard step."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import float64, njit, prange

from fastbp.runtime.compiler import OPTIONS, kernel
from fastbp.runtime.footprints import Accesses, footprint, reads, writes
from fastbp.runtime.jobs import Job, share
from fastbp.simd import functions
from fastbp.simd.bridge import Index, Pointer, TileType, Vector, formula, rehearse
from fastbp.simd.functions import at_least, at_most, where
from fastbp.simd.memory import cast, lanes, load, load_like, store
from fastbp.simd.values import Static, Tile, TileShape


@dataclass(frozen=True)
class Code(Static):
    """A function of a tile and two settings that kernels are compiled with. Equal instructions make equal code."""

    digest: str
    function: Callable[[Vector, Index, Index], Vector] = field(compare=False, repr=False)


class Elementwise(NamedTuple):
    """A function of one tile. Its settings, such as a slope, are arguments, so new ones compile nothing."""

    code: Code
    first_setting: float = 0.0
    second_setting: float = 0.0

    @staticmethod
    def of(function: Callable[..., Vector], setting_count: int = 0) -> Elementwise:
        """`function` takes a tile, and then its settings."""

        def on_tile(x: Tile, *settings: Index) -> Tile:
            row = x.split()[0].shape
            y = function(x, *(Tile.full(row, setting, x.dtype) for setting in settings[:setting_count]))
            if not isinstance(y, Tile):
                return Tile.full(x.shape, y, x.dtype)
            return y if y.dtype == bool else y.astype(x.dtype)

        tiles = [TileType(np.dtype(dtype), TileShape(1, 1, 2)) for dtype in (np.float32, np.float64)]
        instructions = "".join(str(rehearse(on_tile, [tile, float64, float64])[1]) for tile in tiles)
        return Elementwise(Code(hashlib.sha256(instructions.encode()).hexdigest()[:20], on_tile))

    def __call__(self, x: Vector) -> Vector:
        return self.code.function(x, self.first_setting, self.second_setting)


@dataclass(frozen=True)
class Nonlinearity:
    """f and f′. Where f′ follows from the output, backward needs nothing else; otherwise forward saves f′(z)."""

    value: Elementwise  # f(z)
    slope: Elementwise  # f′(z), from z
    saved_slope: Elementwise  # f′(z), from what forward saved
    saves_output: bool
    mask: Elementwise | None = None  # from z, where f′ has only two values
    masked_slope: Elementwise | None = None  # f′(z), from that mask

    @staticmethod
    def from_output(f: Callable[..., Vector], slope: Callable[..., Vector], setting_count: int = 0) -> Nonlinearity:
        functions = f, lambda z, *settings: slope(f(z, *settings), *settings), slope
        value, from_z, from_saved = (Elementwise.of(function, setting_count) for function in functions)
        return Nonlinearity(value, from_z, from_saved, saves_output=True)

    @staticmethod
    def from_input(f: Callable[..., Vector], slope: Callable[..., Vector], setting_count: int = 0) -> Nonlinearity:
        value, from_z = (Elementwise.of(function, setting_count) for function in (f, slope))
        return Nonlinearity(value, from_z, Elementwise.of(lambda saved: saved), saves_output=False)

    def given(self, *settings: float) -> Nonlinearity:
        functions = {name: f for name, f in vars(self).items() if isinstance(f, Elementwise)}
        return replace(self, **{name: Elementwise(f.code, *settings) for name, f in functions.items()})  # type: ignore[arg-type]

    def with_mask_as_slope(self) -> Nonlinearity:
        """For one whose f′ is 0 or 1."""
        return replace(self, mask=self.slope, masked_slope=Elementwise.of(lambda mask: mask > 0))


@cache
def relu() -> Nonlinearity:
    """As in PyTorch, δ passes where z is NaN."""
    return Nonlinearity.from_output(lambda z: at_least(z, 0), lambda a: (a > 0) | (a != a)).with_mask_as_slope()


@cache
def leaky_relu(keeps_sign: bool) -> Nonlinearity:
    """Its setting is the slope below 0."""
    build = Nonlinearity.from_output if keeps_sign else Nonlinearity.from_input
    leaky = build(lambda z, slope: where(z > 0, z, z * slope), lambda a, slope: where(a > 0, 1, slope), 1)
    return replace(leaky, mask=Elementwise.of(lambda z: z > 0), masked_slope=leaky.saved_slope) if keeps_sign else leaky


@cache
def sigmoid() -> Nonlinearity:
    return Nonlinearity.from_output(functions.sigmoid, lambda a: a * (1 - a))


@cache
def tanh() -> Nonlinearity:
    return Nonlinearity.from_output(functions.tanh, lambda a: 1 - a * a)


@cache
def elu() -> Nonlinearity:
    return Nonlinearity.from_output(
        lambda z, alpha: where(z > 0, z, alpha * functions.expm1(at_most(z, 0))),
        lambda a, alpha: where(a > 0, 1, a + alpha),
        setting_count=1,
    )


@cache
def softplus() -> Nonlinearity:
    return Nonlinearity.from_input(
        lambda z, beta, threshold: where(beta * z > threshold, z, functions.softplus(beta * z) * (1 / beta)),
        lambda z, beta, threshold: where(beta * z > threshold, 1, functions.sigmoids(beta * z)[0]),
        setting_count=2,
    )


def _gated(gate: Callable[[Vector], Vector], gate_slope: Callable[[Vector], Vector]) -> Nonlinearity:
    """f(z) = z·gate(z)"""
    return Nonlinearity.from_input(lambda z: z * gate(z), lambda z: gate(z) + z * gate_slope(z))


@cache
def silu() -> Nonlinearity:
    return _gated(functions.sigmoid, lambda z: functions.sigmoid(z) * (1 - functions.sigmoid(z)))


@cache
def hardtanh() -> Nonlinearity:
    """Its settings are the bounds."""
    clipping = Nonlinearity.from_output(functions.clip, lambda a, low, high: ((a > low) & (a < high)) | (a != a), 2)
    return clipping.with_mask_as_slope()


def _hard_gate(z: Vector) -> Vector:
    return functions.clip(z + 3, 0, 6) * (1 / 6)


@cache
def hardsigmoid() -> Nonlinearity:
    return Nonlinearity.from_input(_hard_gate, lambda z: (abs(z) < 3).astype(z.dtype) * (1 / 6))


@cache
def hardswish() -> Nonlinearity:
    return Nonlinearity.from_input(
        lambda z: z * _hard_gate(z), lambda z: where(z <= -3, 0, where(z >= 3, 1, z * (1 / 3) + 0.5))
    )


@cache
def mish() -> Nonlinearity:
    def gate(z: Vector) -> Vector:
        """tanh(softplus z), from one exponential."""
        grown = functions.exp(at_most(z, 20))
        return grown * (grown + 2) / (grown * (grown + 2) + 2)

    return _gated(gate, lambda z: (1 - gate(z) * gate(z)) * functions.sigmoid(z))


@cache
def selu() -> Nonlinearity:
    scale, alpha = 1.0507009873554805, 1.6732632423543772
    return Nonlinearity.from_output(
        lambda z: scale * where(z > 0, z, alpha * functions.expm1(at_most(z, 0))),
        lambda a: where(a > 0, scale, a + scale * alpha),
    )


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
    return z if function is None else Tile.stack([function(row).astype(z.dtype) for row in z.split()])


@formula
def times_slope(delta: Vector, slope: Elementwise, saved: Vector) -> Vector:
    """The Hadamard step on a tile: δ ⊙ f′. A slope that is a mask selects, so an infinite δ leaves no NaN."""
    factor = slope(saved)
    return where(factor, delta, 0) if factor.dtype == bool else delta * factor


@kernel
def hadamard(delta: Pointer, saved: Pointer, slope: Elementwise, out: Pointer, count: int) -> None:
    """out = δ ⊙ slope(saved), in one pass. All are (count,)."""
    for i in range(0, count, lanes(delta)):
        x = load(delta + i, count - i)
        store(out + i, times_slope(x, slope, cast(load_like(x, saved + i, count - i), delta)), count - i)


@footprint(hadamard)
def _(delta: Pointer, saved: Pointer, slope: Elementwise, out: Pointer, count: Index) -> Accesses:
    yield reads(delta, count)
    yield reads(saved, count)
    yield writes(out, count)


@njit(parallel=True, nogil=True, **OPTIONS)
def parallel_hadamard(job: Job, z: Pointer, delta: Pointer, out: Pointer, slope: Elementwise, size: int) -> None:
    """out = δ ⊙ f′(z), on all cores."""
    for part in prange(job.first, job.stop):
        first, count = share(size, np.int64(part), job.parts)
        hadamard(delta + first, z + first, slope, out + first, count)
