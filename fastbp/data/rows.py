"""Users' arrays, checked and handed to plans a few rows at a time."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.columns import Names, check_columns, column_names
from fastbp.data.numeric import as_numbers, is_stored
from fastbp.runtime.symbols import address

# Kernels read contiguous arrays of these types where they lie. Other data is converted a block at a time.
READ_IN_PLACE = {np.dtype(kind): np.dtype(kind).str for kind in (np.uint8, np.int64, np.float32, np.float64)}
SPARSE = "csr"  # in place of such a type
BLOCK_ELEMENTS = 2**21
GAP_ELEMENTS = 2**13  # to read this many from disk and drop them costs about as much as to start another read


class Rows:
    """An array in memory with one row for each sample. `as_rows` takes other kinds too."""

    columns: Names | None = None  # of a table
    ignored: int | None = None  # a label that a loss has found among them, and that counts for nothing

    def __init__(self, value: Any, name: str) -> None:
        self.name = name
        self.values: Any = as_numbers(value, name)
        self.shape: tuple[int, ...] = self.values.shape
        if not self.shape:
            raise ValueError(f"{name} must have one row for each sample, got the single number {value}")
        self.in_place_type = READ_IN_PLACE.get(self.values.dtype) if self.values.flags.c_contiguous else None

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_size(self) -> int:
        return max(1, math.prod(self.shape[1:]))

    def take(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.values[rows]

    def checksum(self, rows: slice | np.ndarray) -> int:
        """Of the values, whatever their type."""
        return zlib.crc32(np.ascontiguousarray(self.take(rows), np.float64).data)

    def sample_shape(self, shape: tuple[Any, ...]) -> tuple[int, ...] | None:
        """That of its samples, if they fit this one. None is any size, and a last axis of 1 may come or go."""
        own = self.shape[1:]
        if own == shape:
            return own
        for sizes in (own, (*own, 1), own[:-1] if own[-1:] == (1,) else own):
            if len(sizes) == len(shape) and all(a and b in (a, None) for a, b in zip(sizes, shape, strict=True)):
                return sizes
        return None

    def has_samples_of(self, shape: tuple[Any, ...]) -> bool:
        return self.sample_shape(shape) is not None

    def expect_samples_of(self, shape: tuple[Any, ...]) -> Rows:
        if not (self.has_samples_of(shape) or (self.shape == (0,) and None not in shape)):
            own, hint = self.shape[1:], ""
            if len(shape) > 1 and own == (shape[-1], *shape[:-1]):
                hint = f"; channels go last, so pass {self.name}.transpose{0, *range(2, len(shape) + 1), 1}"
            elif self.shape == shape:
                hint = f"; for a single sample, pass {self.name}[None]"
            sizes = ", ".join(map(str, shape))
            raise ValueError(f"expected {self.name} of shape (n, {sizes}), got {self.shape}{hint}")
        return self

    def expect(self, is_valid: Callable[[np.ndarray], np.ndarray], what: str | Callable[[Any], str]) -> Rows:
        """Raises an error that names the first row with an entry that is not valid. `what` may depend on its index."""
        step = max(1, BLOCK_ELEMENTS // self.row_size)
        for start in range(0, len(self), step):
            block = self.take(slice(start, start + step))
            if not (valid := is_valid(block)).all():
                index = np.unravel_index(valid.argmin(), valid.shape)
                expected = what if isinstance(what, str) else what(index[1:])
                raise ValueError(f"{self.name}, row {start + index[0]}: expected {expected}, got {block[index]}")
        return self

    def supply(self, inputs: dict[str, int], name: str, stretch: Stretch, dtype: np.dtype) -> np.ndarray:
        """Sets the inputs that a `Load` of this name reads. Returns the array that must live through the run."""
        array, (start, _, order) = self.values, stretch
        if self.in_place_type is None:
            array = np.ascontiguousarray(self.take(stretch.rows), dtype)
            inputs[name] = address(array)
        elif order is None:
            inputs[name] = address(array) + start * (array.nbytes // len(array))
        else:
            inputs[name], inputs[f"{name} order"] = address(array), address(order[start:])
        return array


class Stretch(NamedTuple):
    """The rows for one run of a program: `size` of them from `start`, in `order` if there is one."""

    start: int
    size: int
    order: np.ndarray | None = None

    @property
    def rows(self) -> slice | np.ndarray:
        span = slice(self.start, self.start + self.size)
        return span if self.order is None else self.order[span]


class FrameRows(Rows):
    """A DataFrame of several types has no array behind it, so it stays a frame until rows are taken."""

    def __init__(self, value: Any, name: str) -> None:
        self.name, self.values, self.shape, self.in_place_type = name, value, value.shape, None

    def take(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.values.iloc[rows].to_numpy(np.float64, na_value=np.nan)


class StoredRows(Rows):
    """An array on disk, of which nothing is asked but its shape and slices of rows."""

    def __init__(self, value: Any, name: str) -> None:
        self.name, self.values, self.shape, self.in_place_type = name, value, value.shape, None

    def take(self, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, slice):
            return self._read(*rows.indices(len(self))[:2])
        # Rows are read in the order in which they lie. Near ones share a read, up to the end of a block.
        order = np.argsort(rows)
        ascending = rows[order]
        is_far = (np.diff(ascending) - 1) * self.row_size > GAP_ELEMENTS
        starts_block = np.diff(ascending * self.row_size // BLOCK_ELEMENTS) > 0
        groups = np.split(ascending, np.flatnonzero(is_far | starts_block) + 1)
        pieces = [self._read(int(group[0]), int(group[-1]) + 1)[group - group[0]] for group in groups]
        return np.concatenate(pieces)[np.argsort(order)]

    def _read(self, start: int, stop: int) -> np.ndarray:
        block, expected = as_numbers(self.values[start:stop], self.name), (stop - start, *self.shape[1:])
        if block.shape != expected:
            raise ValueError(f"expected {self.name}[{start}:{stop}] to have shape {expected}, got {block.shape}")
        return block


class SparseRows(Rows):
    """A SciPy sparse matrix, in CSR form."""

    def __init__(self, value: Any, name: str) -> None:
        if value.ndim != 2 or value.dtype.kind not in "biuf":
            raise ValueError(f"a sparse {name} must be a matrix of real numbers, got {value.shape} of {value.dtype}")
        self.name, self.values, self.shape, self.in_place_type = name, value.tocsr(), value.shape, SPARSE
        self.values.check_format(full_check=True)
        self._starts, self._columns = (
            np.ascontiguousarray(a, np.int64) for a in (self.values.indptr, self.values.indices)
        )
        self._entries = self.values.data

    def take(self, rows: slice | np.ndarray) -> np.ndarray:
        """The rows' sums, which show whether they are finite."""
        return np.asarray(self.values[rows].sum(axis=1))

    def checksum(self, rows: slice | np.ndarray) -> int:
        block = self.values[rows]
        return zlib.crc32(np.concatenate([block.indptr, block.indices, block.data], dtype=np.float64).data)

    def supply(self, inputs: dict[str, int], name: str, stretch: Stretch, dtype: np.dtype) -> np.ndarray:
        self._entries = np.ascontiguousarray(self._entries, dtype)
        inputs[name], inputs[f"{name} columns"] = address(self._entries), address(self._columns)
        inputs[f"{name} starts"] = address(self._starts[stretch.start if stretch.order is None else 0 :])
        inputs[f"{name} order"] = 0 if stretch.order is None else address(stretch.order[stretch.start :])
        return self._entries


class CountedRows(Rows):
    """Weights, or else ones, with zeros where a label is the ignored one. A sample's have this shape."""

    def __init__(self, labels: Rows, weights: Rows | None, shape: tuple[int, ...]) -> None:
        self.name, self.values, self.shape, self.in_place_type = "sample_weight", None, (len(labels), *shape), None
        self._labels, self._weights = labels, weights

    def take(self, rows: slice | np.ndarray) -> np.ndarray:
        counts = (self._labels.take(rows) != self._labels.ignored).reshape(-1, self.row_size)
        if self._weights is not None:
            counts = counts * self._weights.take(rows).reshape(len(counts), -1)
        return counts.reshape(-1, *self.shape[1:])


def as_rows(value: Any, name: str) -> Rows:
    if type(value) is np.ndarray:
        return Rows(value, name)
    if is_stored(value):
        return StoredRows(value, name)
    columns = column_names(value)
    is_numeric_frame = columns and hasattr(value, "iloc") and all(dtype.kind in "biuf" for dtype in value.dtypes)
    rows = FrameRows(value, name) if is_numeric_frame else Rows(value, name)
    rows.columns = columns
    return rows


def input_rows(x: Any, name: str, shape: tuple[Any, ...], columns: Mapping[str, Names]) -> Rows:
    """An input of a network that has been trained on these columns."""
    if isinstance(x, Mapping) and not hasattr(x, "tocsr"):
        raise ValueError(f"expected {name} to be one array, got a dict with the keys {list(x)}")
    rows = SparseRows(x, name) if hasattr(x, "tocsr") else as_rows(x, name)
    check_columns(columns, name, rows.columns)
    return rows.expect_samples_of(shape)


def expect_count(arrays: Iterable[Rows], count: int) -> None:
    for rows in arrays:
        if len(rows) != count:
            raise ValueError(f"expected {rows.name} to have {count} rows, one for each sample, got {len(rows)}")


def expect_indices(rows: Rows) -> None:
    """Conversion would cut a fraction off without a word."""
    if getattr(rows.values, "dtype", np.dtype(float)).kind not in "biu":
        rows.expect(lambda v: (v == np.floor(v)) & (abs(v) < 2**53), "a whole number, for it is used as an index")


def expect_ids(rows: Rows, limits: np.ndarray) -> None:
    """Each element of a sample must be an id under its limit, unless that is infinite."""
    if rows.in_place_type == SPARSE:
        raise ValueError(f"{rows.name} holds ids, so it cannot be sparse")
    limits = limits.reshape(rows.shape[1:]) if len(rows) else limits

    def is_valid(ids: np.ndarray) -> np.ndarray:
        is_id = (ids >= 0) & (ids < limits)
        return (is_id & (ids == np.floor(ids)) if ids.dtype.kind == "f" else is_id) | np.isinf(limits)

    def expected(index: tuple[int, ...]) -> str:
        place = f" at {[*map(int, index)]}" if index else ""
        return f"an id from 0 to {limits[index] - 1:.0f}{place}"

    rows.expect(is_valid, expected)
