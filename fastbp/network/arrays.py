"""A network's weights, running statistics, gradients and random state."""

import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.numeric import as_numbers
from fastbp.graph.values import Shape
from fastbp.kernels.tables import MARKS
from fastbp.layers.base import Weight
from fastbp.lowering.shares import padded
from fastbp.runtime.layout import aligned_zeros
from fastbp.runtime.symbols import Reference

LARGE = 2**14  # numbers of a parameter that gets loops of its own


def known_arrays(arrays: Mapping[str, Any], names: Iterable[str], what: str) -> dict[str, np.ndarray]:
    if not isinstance(arrays, Mapping):
        raise ValueError(f"{what} must be a dict of arrays by name, got {type(arrays).__name__}")
    return {name: as_numbers(arrays[name], name) for name in names if name in arrays}


def checked_arrays(arrays: Mapping[str, Any], shapes: Mapping[str, Shape], what: str) -> dict[str, np.ndarray]:
    """The arrays, if they are exactly those of `shapes`. Otherwise the error names every one that is not."""
    found = known_arrays(arrays, shapes, what)
    problems = [f"{name} is missing" for name in shapes if name not in arrays]
    problems += [f"{name} is not expected" for name in arrays if name not in shapes]
    problems += [
        f"{name} has shape {a.shape}, not {shapes[name]}" for name, a in found.items() if a.shape != shapes[name]
    ]
    if problems:
        raise ValueError(f"{what} does not fit the network: {'; '.join(problems)}")
    return found


class Slot(NamedTuple):
    start: int
    shape: Shape

    @property
    def stop(self) -> int:
        """Where the next slot starts: on a new cache line."""
        return self.start + padded(math.prod(self.shape))

    def view(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.start : self.start + math.prod(self.shape)].reshape(self.shape)


class Arrays:
    """All lie in one flat buffer, the learned ones first, so that an optimizer makes one pass.

    A large table of embeddings has `marks`: a bit for each row, which is clear only if that row's gradient is zeros.
    """

    def __init__(self, weights: Mapping[str, Weight], tables: Iterable[str], dtype: np.dtype) -> None:
        self.dtype = dtype
        self.learned = tuple(name for name, weight in weights.items() if weight.is_learned)
        slots, size = {}, 0
        for name in sorted(weights, key=lambda name: not weights[name].is_learned):
            slots[name] = Slot(size, weights[name].shape)
            size = slots[name].stop
        self.slots = {name: slots[name] for name in weights}
        self.learned_size = slots[self.learned[-1]].stop if self.learned else 0
        self.values = aligned_zeros(size, dtype)
        self.gradients = aligned_zeros(self.learned_size, dtype)
        self.random_state = np.zeros(2, np.int64)  # the seed, and the number of training passes so far
        large_tables = [name for name in tables if math.prod(slots[name].shape) >= LARGE]
        self.marks = {name: np.zeros(math.ceil(slots[name].shape[0] / MARKS), np.int64) for name in large_tables}

    def mark_all_rows(self) -> None:
        """Before anything but a training step writes the gradients."""
        for marks in self.marks.values():
            marks[:] = -1

    def checksum(self) -> int:
        """Recognises these weights in a copy of their network."""
        checksum = zlib.crc32(repr(self.shapes(self.learned)).encode())
        for name in self.learned:
            checksum = zlib.crc32(self.slots[name].view(self.values).ravel().data, checksum)
        return checksum

    def shapes(self, names: Iterable[str]) -> dict[str, Shape]:
        return {name: self.slots[name].shape for name in names}

    def copies(self, flat: np.ndarray, names: Iterable[str]) -> dict[str, np.ndarray]:
        return {name: self.slots[name].view(flat).copy() for name in names}

    def fill(self, flat: np.ndarray, arrays: Mapping[str, np.ndarray | float]) -> None:
        for name, array in arrays.items():
            self.slots[name].view(flat)[...] = array

    def pointer(self, flat: Reference, name: str) -> Reference:
        return flat.within(self.slots[name].start, self.slots[name].stop)
