"""Dropout, noise, flips and crops. A number is a hash of its position: it needs no memory, nor order among threads."""

import math
from typing import NamedTuple

import numpy as np

from fastbp.kernels.copying import copy, copy_columns, fill_zeros
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import log, polynomial, sqrt, where
from fastbp.simd.memory import cast, column_numbers, lanes, load, splat, store


@kernel
def scramble(value: Index) -> Index:
    """The finaliser of SplitMix64."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@formula
def random_bits(like: Vector, first: Index, key: Index, second_key: Index) -> Vector:
    """32 random bits for each of the positions first, first + 1, …"""
    bits = (column_numbers(like.shape, np.dtype(np.uint32)) + first) * 0x9E3779B1 + key
    bits = ((bits ^ (bits >> 16)) * 0x7FEB352D) ^ second_key
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@kernel
def key_of(random_state: Pointer, stream: int) -> Index:
    """`random_state` holds the network's seed and the number of the pass. Each use within a pass is a stream."""
    return scramble(scramble(np.uint64(random_state[0]) + np.uint64(stream)) + np.uint64(random_state[1]))


@kernel
def dropout(x: Pointer, y: Pointer, p: float, random_state: Pointer, stream: int, first: int, count: int) -> None:
    """y = x / (1 − p), or 0 with probability p, for `count` elements that start at position `first` of the batch.

    Backward is the same call on δ.
    """
    key = key_of(random_state, stream)
    threshold, scale = min(int(p * 2**32), 2**32 - 1), 1 / (1 - p) if p < 1 else 0.0
    for i in range(0, count, lanes(x)):
        value = load(x + i, count - i)
        kept = random_bits(value, first + i, key, key >> np.uint64(32)) >= threshold
        store(y + i, value * where(kept, splat(scale, x), 0), count - i)


@footprint(dropout)
def _(x: Pointer, y: Pointer, p: float, random_state: Pointer, stream: int, first: Index, count: Index) -> Accesses:
    yield reads(x, count)
    yield reads(random_state, 2)
    yield writes(y, count)


@formula
def standard_normal(u: Vector, v: Vector) -> Vector:
    """Box and Muller's √(−2 log u)·sin θ, for u and v uniform between 0 and 1. Half a turn of θ will do."""
    angle = (v - 0.5) * math.pi
    sine = angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    return sqrt(abs(2 * log(u))) * sine


@kernel
def noise(y: Pointer, random_state: Pointer, stream: int, first: int, count: int) -> None:
    """y = standard normal numbers, for `count` elements that start at position `first` of the batch."""
    key = key_of(random_state, stream)
    other_key = scramble(key)
    for i in range(0, count, lanes(y)):
        u = cast(random_bits(splat(0, y), first + i, key, key >> np.uint64(32)), y)
        v = cast(random_bits(splat(0, y), first + i, other_key, other_key >> np.uint64(32)), y)
        store(y + i, standard_normal((u + 0.5) * 2.0**-32, (v + 0.5) * 2.0**-32), count - i)


@footprint(noise)
def _(y: Pointer, random_state: Pointer, stream: int, first: Index, count: Index) -> Accesses:
    yield reads(random_state, 2)
    yield writes(y, count)


class Moves(NamedTuple):
    """Along the middle axis of samples of (outer, size, inner). `direction` is 1, or −1 for the adjoint."""

    outer: int
    size: int
    inner: int
    flips: int
    reach: int
    direction: int


@kernel
def jitter(x: Pointer, y: Pointer, moves: Moves, random_state: Pointer, stream: int, first: int, count: int) -> None:
    """y[n, :, i] = x[n, :, size − 1 − i] or x[n, :, i + shift], or 0 outside, for `count` samples from `first` on.

    Each sample draws whether it is flipped, or its shift from −reach to reach.
    """
    outer, size, inner, flips, reach, direction = moves
    key, length = key_of(random_state, stream), size * inner
    for n in range(count):
        draw: Index = np.int64(scramble(key + np.uint64(first + n)) >> np.uint64(1))
        shift = min(max((draw % (2 * reach + 1) - reach) * direction, -size), size) * inner
        for start in range(n * outer * length, (n + 1) * outer * length, length):
            if flips and draw % 2:
                copy_columns(x + (start + length - inner), -inner, y + start, inner, size, inner)
            else:
                fill_zeros(y + (start + (length - shift if shift > 0 else 0)), abs(shift))
                copy(x + (start + max(shift, 0)), y + (start + max(-shift, 0)), length - abs(shift))


@footprint(jitter)
def _(x: Pointer, y: Pointer, moves: Moves, random_state: Pointer, stream: int, first: Index, count: Index) -> Accesses:
    yield reads(x, count * math.prod(moves[:3]))
    yield reads(random_state, 2)
    yield writes(y, count * math.prod(moves[:3]))
