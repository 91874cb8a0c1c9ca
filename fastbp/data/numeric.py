"""Whatever users pass as numbers, as a NumPy array."""

from typing import Any

import numpy as np

from fastbp.data.columns import column_names

# Tables, sparse matrices and other libraries' tensors have a shape and slices too.
IN_MEMORY = ("__array_interface__", "__dlpack__", "columns", "iloc", "tocsr")


def is_stored(value: Any) -> bool:
    """Whether it is an array that is read slice by slice, as h5py's and zarr's are."""
    shape = getattr(value, "shape", None)
    has_slices = isinstance(shape, tuple) and shape != () and hasattr(value, "__getitem__")
    return has_slices and not any(hasattr(type(value), mark) for mark in IN_MEMORY)


def as_numbers(value: Any, name: str) -> np.ndarray:
    """An array of real numbers, copied only if it is not one already."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    try:
        array = np.asarray(_unwrapped(value))
    except np.ma.MaskError:
        raise ValueError(f"{name} has masked entries: fill or drop them first") from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "biuf":
        return array
    if array.ndim == 2 and (names := column_names(value)):
        columns = [_converted(array[:, index], f"column {column!r} of {name}") for index, column in enumerate(names)]
        return np.stack(columns, axis=1)
    return _converted(array, name)


def _converted(array: np.ndarray, name: str) -> np.ndarray:
    """For types that are not NumPy's own real numbers."""
    if np.can_cast(array.dtype, np.float32):  # such as bfloat16
        return array.astype(np.float32)
    if array.dtype != object or not array.ndim:
        found = array.dtype if array.ndim else type(array.item()).__name__
        raise ValueError(f"{name} must be an array of real numbers, got {found}")
    return np.array([_as_float(item, name) for item in array.flat]).reshape(array.shape)


def _as_float(item: Any, name: str) -> float:
    if item is np.ma.masked:
        raise ValueError(f"{name} has masked entries: fill or drop them first")
    try:
        return float(item + 0)  # the sum refuses text, which float would parse
    except TypeError, ValueError, OverflowError:
        raise ValueError(f"{name} must be a rectangular array of real numbers, but holds {item!r:.60}") from None


def _unwrapped(value: Any) -> Any:
    """Arrays and numbers, perhaps in lists. NumPy by itself would drop masks, and fail on some tensors."""
    if is_stored(value):
        value = value[0 : value.shape[0]]
    if hasattr(type(value), "detach"):
        return _tensor_values(value)
    if _is_sequence(value):
        items = value if isinstance(value, list | tuple) else [value[index] for index in range(len(value))]
        are_plain = all(issubclass(kind, int | float | np.generic) for kind in set(map(type, items)))
        return items if are_plain else [_unwrapped(item) for item in items]
    array = np.asanyarray(value)
    if np.ma.is_masked(array):
        raise np.ma.MaskError
    return array


def _is_sequence(value: Any) -> bool:
    has_items = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return has_items and not (isinstance(value, str | bytes) or hasattr(value, "shape") or hasattr(value, "keys"))


def _tensor_values(tensor: Any) -> np.ndarray:
    numpy_lacks_its_type = str(tensor.dtype).startswith(("torch.bfloat", "torch.float8"))
    return (tensor.detach().float() if numpy_lacks_its_type else tensor).numpy(force=True)
