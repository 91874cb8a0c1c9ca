"""Users' arrays, checked and handed to plans a few rows at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastbp.kernels import copying
from fastbp.runtime.plan import STEP, Plan
from fastbp.runtime.symbols import Tensor

# Kernels read contiguous arrays of these types where they lie. Other data is converted a block at a time.
READ_IN_PLACE = {np.dtype(kind): np.dtype(kind).str for kind in (np.uint8, np.int64, np.float32, np.float64)}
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

    def supply(self, inputs: dict[str, int], name: str, source: Rows, dtype: np.dtype) -> np.ndarray:
        """Sets the inputs that `read_batch` asked for. Returns the array that must live through the run."""
        if source.in_place_type is None:
            array = np.ascontiguousarray(source.take(self.rows), dtype)
            inputs[name] = array.ctypes.data
        elif self.order is None:
            array = source.values
            inputs[name] = array.ctypes.data + self.start * (array.nbytes // len(array))
        else:
            array = source.values
            inputs[name], inputs[f"{name} order"] = array.ctypes.data, self.order[self.start :].ctypes.data
        return array


def read_batch(plan: Plan, name: str, shape: tuple[int, ...], source_type: str | None) -> Tensor:
    """Adds the call that shuffles and converts each step's rows into the workspace."""
    batch = plan.tensor(shape)
    source, order, block = (
        plan.external(name, source_type),
        plan.external(f"{name} order", np.int64),
        plan.rows(1, batch.size),
    )
    first = STEP * plan.batch + block.sample + block.first
    block.call(copying.gather, source, order, first, block.of(batch), block.count, batch.size)
    return batch


def write_batch(plan: Plan, name: str, batch: Tensor) -> None:
    """Adds the call that copies each step's rows to the array that this input points to."""
    target, block = Tensor(plan.external(name) + STEP * (plan.batch * batch.size), batch.shape), plan.elements(batch)
    block.call(copying.copy, block.of(batch), block.of(target), block.count)
