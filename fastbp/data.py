"""Users' arrays, checked and handed to plans a few rows at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastbp.kernels import copying, sparse
from fastbp.passes.sparse import SparseBatch
from fastbp.runtime.plan import STEP, Delivery, Plan
from fastbp.runtime.symbols import Tensor, address

# Kernels read contiguous arrays of these types where they lie. Other data is converted a block at a time.
READ_IN_PLACE = {np.dtype(kind): np.dtype(kind).str for kind in (np.uint8, np.int64, np.float32, np.float64)}
SPARSE = "csr"
BLOCK_ELEMENTS = 2**21


def as_numbers(value: Any, name: str) -> np.ndarray:
    """An array of real numbers, copied only if it is not one already."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries: fill or drop them first")
    try:
        array = np.asarray(value)
        if array.dtype == object and array.ndim:
            array = np.array([float(+item) for item in array.flat]).reshape(array.shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of real numbers, got {type(value).__name__} of {array.dtype}")
    return array


class Rows:
    """An array with one row for each sample."""

    def __init__(self, value: Any, name: str) -> None:
        # A DataFrame of several types has no array behind it, so it stays a frame until rows are taken.
        self._is_frame = hasattr(value, "columns") and hasattr(value, "iloc") and _is_numeric(value)
        self.name = name
        self.values: Any = value if self._is_frame else as_numbers(value, name)
        self.shape: tuple[int, ...] = self.values.shape
        if not self.shape:
            raise ValueError(f"{name} must have one row for each sample, got the single number {value}")
        is_contiguous = not self._is_frame and self.values.flags.c_contiguous
        self.in_place_type = READ_IN_PLACE.get(self.values.dtype) if is_contiguous else None

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.values.iloc[rows].to_numpy(np.float64, na_value=np.nan) if self._is_frame else self.values[rows]

    def has_samples_of(self, shape: tuple[int, ...]) -> bool:
        """A last axis of size 1 may be left out, or added."""
        own = self.shape[1:]
        return own == shape or (*own, 1) == shape or own == (*shape, 1)

    def expect_samples_of(self, shape: tuple[int, ...]) -> "Rows":
        if not (self.has_samples_of(shape) or self.shape == (0,)):
            own, hint = self.shape[1:], ""
            if len(shape) > 1 and own == (shape[-1], *shape[:-1]):
                hint = f"; channels go last, so pass {self.name}.transpose{0, *range(2, len(shape) + 1), 1}"
            elif self.shape == shape:
                hint = f"; for a single sample, pass {self.name}[None]"
            sizes = ", ".join(map(str, shape))
            raise ValueError(f"expected {self.name} of shape (n, {sizes}), got {self.shape}{hint}")
        return self

    def expect(self, is_valid: Callable[[np.ndarray], np.ndarray], what: str) -> "Rows":
        """Raises an error that names the first row with an entry that is not valid."""
        step = max(1, BLOCK_ELEMENTS * len(self) // max(1, self.values.size))
        for start in range(0, len(self), step):
            block = self.take(slice(start, start + step))
            if not (valid := is_valid(block)).all():
                index = np.unravel_index(valid.argmin(), valid.shape)
                raise ValueError(f"{self.name}, row {start + index[0]}: expected {what}, got {block[index]}")
        return self

    def supply(self, inputs: dict[str, int], name: str, stretch: "Stretch", dtype: np.dtype) -> np.ndarray:
        """Sets the inputs that `read_batch` asked for. Returns the array that must live through the run."""
        array, (start, _, order) = self.values, stretch
        if self.in_place_type is None:
            array = np.ascontiguousarray(self.take(stretch.rows), dtype)
            inputs[name] = address(array)
        elif order is None:
            inputs[name] = address(array) + start * (array.nbytes // len(array))
        else:
            inputs[name], inputs[f"{name} order"] = address(array), address(order[start:])
        return array


def _is_numeric(frame: Any) -> bool:
    return all(dtype.kind in "biuf" for dtype in frame.dtypes)


class Stretch(NamedTuple):
    """The rows for one run of a program: `size` of them from `start`, in `order` if there is one."""

    start: int
    size: int
    order: np.ndarray | None = None

    @property
    def rows(self) -> slice | np.ndarray:
        span = slice(self.start, self.start + self.size)
        return span if self.order is None else self.order[span]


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

    def supply(self, inputs: dict[str, int], name: str, stretch: "Stretch", dtype: np.dtype) -> np.ndarray:
        self._entries = np.ascontiguousarray(self._entries, dtype)
        inputs[name], inputs[f"{name} columns"] = address(self._entries), address(self._columns)
        inputs[f"{name} starts"] = address(self._starts[stretch.start if stretch.order is None else 0 :])
        inputs[f"{name} order"] = 0 if stretch.order is None else address(stretch.order[stretch.start :])
        return self._entries


def input_rows(x: Any, shape: tuple[int, ...]) -> Rows:
    """A network's input."""
    return (SparseRows if hasattr(x, "tocsr") else Rows)(x, "x").expect_samples_of(shape)


def read_batch(plan: Plan, name: str, shape: tuple[int, ...], source_type: str | None, borrow: bool = False) -> Tensor:
    """Adds the call that shuffles and converts each step's rows into the workspace.

    With `borrow`, the rows come in order and outlive their use, so those of the right type stay where they are.
    """
    if borrow and source_type in (None, plan.dtype.str):
        return _rows_of_step(plan, name, shape)
    order, first = plan.external(f"{name} order", np.int64), STEP * plan.batch
    if source_type == SPARSE:
        starts, columns = (plan.external(f"{name} {part}", np.int64) for part in ("starts", "columns"))
        values = plan.external(name)
        return SparseBatch(values, shape, sparse.SparseRows(starts, columns, values, order, first))
    batch, source = plan.tensor(shape), plan.external(name, source_type)
    block = plan.rows(1, batch.size)
    first += block.sample + block.first
    block.call(copying.gather, source, order, first, block.of(batch), block.count, batch.size)
    return batch


def _rows_of_step(plan: Plan, name: str, shape: tuple[int, ...]) -> Tensor:
    return Tensor(plan.external(name) + STEP * (plan.batch * math.prod(shape)), shape)


def write_batch(plan: Plan, name: str, batch: Tensor) -> None:
    """Adds the call that copies each step's rows to the array that this input points to."""
    target, block = _rows_of_step(plan, name, batch.shape), plan.elements(batch)
    block.call(copying.copy, block.of(batch), block.of(target), block.count)
    plan.deliveries.append(Delivery(batch.data, target.data, block.loop, block.loop.calls[-1]))
