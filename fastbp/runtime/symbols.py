"""Placeholders for the numbers and addresses that are known only when a plan runs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbp.simd.bridge import Index

# The runner's variables. Those from WORKSPACE on come with each run.
START, COUNT, SPAN, RESUMED, PART, STEP, FRAME, WORKSPACE, FIRST_INPUT = range(9)

_AFTER_HEADER = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


@dataclass(slots=True, eq=False)  # never changed, but a frozen one takes three times as long to make
class Affine:
    """constant + Σ coefficient·variable, which the runner works out before each call."""

    terms: dict[int, int]
    constant: int = 0

    def __add__(self, other: Index) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.terms, self.constant + int(other))
        terms = self.terms.copy()
        for name, factor in other.terms.items():
            terms[name] = terms.get(name, 0) + factor
        return Affine(terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine:
        return Affine({name: value * factor for name, value in self.terms.items()}, self.constant * factor)

    __radd__, __rmul__ = __add__, __mul__


def variable(name: int) -> Affine:
    return Affine({name: 1})


@dataclass(eq=False)
class Buffer:
    """Memory that a plan needs for a while. `layout.py` finds it a place in the workspace."""

    size: int  # in bytes
    sample_size: int = 0  # bytes a sample, if it holds one batch
    private: bool = False  # each part has its own, valid for one turn of one loop


@dataclass(slots=True, eq=False)
class Reference:
    """A typed pointer into a buffer, into an array, or to wherever one of the run's inputs points."""

    base: Buffer | np.ndarray | Affine
    dtype: np.dtype
    offset: Index = 0  # in elements

    def __add__(self, offset: Index) -> Reference:
        return Reference(self.base, self.dtype, self.offset + offset)

    def array(self, shape: tuple[int, ...]) -> np.ndarray:
        """What a pointer into a flat array points to."""
        assert isinstance(self.base, np.ndarray)
        return self.base[self.offset : self.offset + math.prod(shape)].reshape(shape)


def reference(array: np.ndarray) -> Reference:
    return Reference(array, array.dtype)


def address(array: np.ndarray) -> int:
    """`array.ctypes.data`, in a tenth of the time. In NumPy's binary interface it follows the object's header."""
    return _AFTER_HEADER[id(array) >> 3]


def append_addresses(found: list[int], arrays: Iterable[np.ndarray], last: np.ndarray) -> list[int]:
    """Written out, since a call of a few microseconds would notice `map` or a comprehension."""
    for array in arrays:
        found.append(_AFTER_HEADER[id(array) >> 3])
    found.append(_AFTER_HEADER[id(last) >> 3])
    return found


def null(dtype: Any) -> Reference:
    return Reference(Affine({}), np.dtype(dtype))


@dataclass(frozen=True)
class Tensor:
    """A contiguous batch of samples."""

    data: Reference
    shape: tuple[int, ...]  # one sample's

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[-1]

    @property
    def pixels(self) -> int:
        """The rows of one sample, seen as a matrix with a column for each channel."""
        return math.prod(self.shape[:-1])

    def at(self, sample: Index) -> Reference:
        return self.data + sample * self.size

    def reshape(self, shape: tuple[int, ...]) -> Tensor:
        return Tensor(self.data, shape)
