"""Placeholders for the numbers and addresses that are known only when a plan runs."""

import ctypes
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbp.simd.bridge import Index

# The runner's variables. Those from WORKSPACE on come with each run.
START, COUNT, SPAN, RESUMED, PART, STEP, FIRST_SAMPLE, FRAME = range(8)
NEXT_SPAN, ERRANDS, WORKSPACE, BATCH, FIRST_INPUT = range(8, 13)
WORD = np.dtype(np.int64)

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

    def __sub__(self, other: Index) -> Affine:
        return self + other * -1

    __radd__ = __add__
    __rmul__ = __mul__


def coefficient(number: Index, name: int) -> int:
    """By how much a number grows with one of the runner's variables."""
    return number.terms.get(name, 0) if isinstance(number, Affine) else 0


def variable(name: int) -> Affine:
    return Affine({name: 1})


@dataclass(eq=False)
class Buffer:
    """Memory that a plan needs for a while. `layout.py` finds it a place in the workspace."""

    size: int  # in bytes
    sample_size: int = 0  # bytes a sample, if it holds one batch
    private: bool = False  # each part has its own, valid for one turn of one loop
    home: Reference | None = None  # where it lies, if not in the workspace


@dataclass(slots=True, eq=False)
class Reference:
    """A typed pointer into a buffer, into an array, or to wherever one of the run's inputs points."""

    base: Buffer | np.ndarray | Affine
    dtype: np.dtype
    offset: Index = 0  # in elements
    extent: range | None = None  # the elements of its base that calls may reach through it, if not all

    def __add__(self, offset: Index) -> Reference:
        return Reference(self.base, self.dtype, self.offset + offset, self.extent)

    def within(self, start: int, stop: int) -> Reference:
        """Points to one piece of a flat array, so that calls on other pieces need not wait for those on this."""
        return Reference(self.base, self.dtype, start, range(start, stop))

    @property
    def is_null(self) -> bool:
        return isinstance(self.base, Affine) and not self.base.terms

    def at_home(self) -> Reference:
        home = self.base.home if isinstance(self.base, Buffer) else None
        return home + self.offset if home else self


def memory_of(reference: Reference) -> Hashable:
    """The same for all pointers into one buffer, array or input."""
    base = reference.base
    return tuple(base.terms) if isinstance(base, Affine) else id(base)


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


@dataclass(frozen=True, eq=False)
class Tensor:
    """A contiguous batch of samples or, like a weight, a single array."""

    data: Reference
    shape: tuple[int, ...]  # one sample's
    is_batch: bool = True
    constant: np.ndarray | None = None  # its numbers, if they never change

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def pixels(self) -> int:
        """The rows of one sample, seen as a matrix with a column for each channel."""
        return math.prod(self.shape[:-1])

    def at(self, sample: Index) -> Reference:
        return self.data + sample * self.size

    def reshape(self, shape: tuple[int, ...]) -> Tensor:
        return Tensor(self.data, shape, self.is_batch, self.constant)
