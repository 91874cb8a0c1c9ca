"""Brings users' arrays into the form that kernels take, and results back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastbp.data import as_numbers

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def operands(**named: Any) -> list[np.ndarray]:
    """The arrays, all in the type of the first that holds floats."""
    arrays = [as_numbers(value, name) for name, value in named.items()]
    leader = next((array.dtype for array in arrays if array.dtype.kind == "f"), arrays[0].dtype)
    dtype = FLOAT32 if leader.itemsize <= (4 if leader.kind == "f" else 2) else FLOAT64
    return [array.astype(dtype, copy=False) for array in arrays]


def expect_shape(array: np.ndarray, shape: tuple[int, ...], name: str) -> None:
    if array.shape != shape:
        raise ValueError(f"expected {name} of shape {shape}, got {array.shape}")


def channels_last_shape(shape: Sequence[int], name: str, channels_first: bool) -> tuple[int, ...]:
    if len(shape) != 4 or 0 in shape[1:]:
        axes = "(N, C, H, W)" if channels_first else "(N, H, W, C)"
        raise ValueError(f"expected {name} of shape {axes}, with no axis but N empty, got {tuple(shape)}")
    return (shape[0], *shape[2:], shape[1]) if channels_first else tuple(shape)


def users_shape(shape: tuple[int, ...], channels_first: bool) -> tuple[int, ...]:
    return (shape[0], shape[3], *shape[1:3]) if channels_first else shape


def channels_last(images: np.ndarray, channels_first: bool) -> np.ndarray:
    return images.transpose(0, 2, 3, 1) if channels_first else images


def result(out: np.ndarray | None, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if out is None:
        return np.empty(shape, dtype)
    if not isinstance(out, np.ndarray) or out.dtype != dtype or not out.flags.writeable:
        raise ValueError(f"out must be a writable array of {dtype}, got {getattr(out, 'dtype', type(out).__name__)}")
    expect_shape(out, shape, "out")
    return out


def compute(kernel: Callable[..., None], inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """Calls `kernel(*inputs, *outputs)` on contiguous arrays, of which no output overlaps an input."""
    inputs = [np.ascontiguousarray(array) for array in inputs]
    targets = [
        out
        if out.flags.c_contiguous and not any(np.may_share_memory(out, array) for array in inputs)
        else np.empty(out.shape, out.dtype)
        for out in outputs
    ]
    kernel(*inputs, *targets)
    for out, target in zip(outputs, targets, strict=True):
        if target is not out:
            out[...] = target
