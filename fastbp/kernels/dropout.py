"""Dropout. The mask is a hash of each element's position, so it needs no memory and no order among threads."""

import numpy as np

from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import where
from fastbp.simd.memory import column_numbers, lanes, load, splat, store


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
def dropout(x: Pointer, y: Pointer, p: float, random_state: Pointer, layer: int, first: int, count: int) -> None:
    """y = x / (1 − p), or 0 with probability p, for `count` elements that start at position `first` of the batch.

    `random_state` holds the network's seed and the number of the pass. Backward is the same call on δ.
    """
    key = scramble(scramble(np.uint64(random_state[0]) + np.uint64(layer)) + np.uint64(random_state[1]))
    threshold, scale = min(int(p * 2**32), 2**32 - 1), 1 / (1 - p) if p < 1 else 0.0
    for i in range(0, count, lanes(x)):
        value = load(x + i, count - i)
        kept = random_bits(value, first + i, key, key >> np.uint64(32)) >= threshold
        store(y + i, value * where(kept, splat(scale, x), 0), count - i)
