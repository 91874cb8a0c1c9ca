"""Brings users' arrays into the form that kernels take, and results back."""

from typing import Any

import numpy as np

from fastbp.data.numeric import as_numbers
from fastbp.graph.values import Shape

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def operands(names: str, *values: Any) -> tuple[np.ndarray, ...]:
    """Contiguous arrays, all in the type of the first that holds floats. `names` has a word for each."""
    dtype = values[0].dtype if type(values[0]) is np.ndarray else None
    if dtype is FLOAT32 or dtype is FLOAT64:
        for value in values:
            if type(value) is not np.ndarray or value.dtype is not dtype or not value.flags.c_contiguous:
                break
        else:
            return values
    arrays = [as_numbers(value, name) for name, value in zip(names.split(), values, strict=False)]
    leader = next((array.dtype for array in arrays if array.dtype.kind == "f"), arrays[0].dtype)
    dtype = FLOAT32 if leader.itemsize <= (4 if leader.kind == "f" else 2) else FLOAT64
    return tuple(np.asarray(array, dtype, order="C") for array in arrays)


def expect_shape(shape: Shape, expected: Shape, name: str) -> None:
    if shape != expected:
        raise ValueError(f"expected {name} of shape {expected}, got {shape}")


def checked_output(out: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    if not isinstance(out, np.ndarray) or out.dtype != dtype or not out.flags.writeable:
        raise ValueError(f"out must be a writable array of {dtype}, got {getattr(out, 'dtype', type(out).__name__)}")
    expect_shape(out.shape, shape, "out")
    return out
