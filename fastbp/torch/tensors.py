"""Moves tensors between PyTorch's layouts and fastbp's."""

import math

import numpy as np
import torch

from fastbp.ops.arrays import Shape
from fastbp.ops.operation import ELEMENT_WORK, Operation, planned, remembered
from fastbp.passes.transposing import reverse_axes, transpose_samples
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.torch.operations import FIRST


@remembered
def _moving_channels(dtype: np.dtype, shape: Shape, to_last: bool) -> Operation:
    size, moved = math.prod(shape[1:]), (*shape[2:], shape[1]) if to_last else (shape[-1], *shape[1:-1])

    def trace(plan: Plan, source: Reference, target: Reference) -> None:
        transpose_samples(plan, Tensor(source, (size,)), shape[1] if to_last else size // shape[-1], target)

    return Operation(planned(trace, 2, dtype, shape[0], ELEMENT_WORK * size), dtype, [(shape[0], *moved)])


def channels_last(tensor: torch.Tensor, channels: str) -> np.ndarray:
    batch = tensor.numpy(force=True)
    if channels != FIRST or batch.ndim == 2:
        return batch
    if (view := np.moveaxis(batch, 1, -1)).flags.c_contiguous or not batch.flags.c_contiguous:
        return view
    return _moving_channels(batch.dtype, batch.shape, True).result([batch], None)


def as_tensor(batch: np.ndarray, channels: str, is_contiguous: bool = False) -> torch.Tensor:
    if channels != FIRST or batch.ndim == 2:
        return torch.from_numpy(batch)
    if is_contiguous:
        return torch.from_numpy(_moving_channels(batch.dtype, batch.shape, False).result([batch], None))
    return torch.from_numpy(np.moveaxis(batch, -1, 1))


@remembered
def _reordering_weights(dtype: np.dtype, shape: Shape, to_pytorch: bool) -> Operation:
    """Between our (…, in, out), of this shape, and (out, in, …)."""
    *kernel, inputs, outputs = shape
    axes = math.prod(kernel), inputs, outputs

    def trace(plan: Plan, source: Reference, target: Reference) -> None:
        reverse_axes(plan, source, axes if to_pytorch else axes[::-1], target)

    run = planned(trace, 2, dtype, 1, ELEMENT_WORK * math.prod(shape))
    return Operation(run, dtype, [(outputs, inputs, *kernel) if to_pytorch else shape])


def read_parameter(tensor: torch.Tensor, array: np.ndarray) -> None:
    """Copies a PyTorch parameter into a network's array of its size and type."""
    source = tensor.numpy(force=True)
    if array.ndim == 1:
        array[:] = source
    else:
        assert (source.size, source.dtype) == (array.size, array.dtype)
        _reordering_weights(array.dtype, array.shape, False).result([np.ascontiguousarray(source)], array)


def to_parameter(array: np.ndarray) -> torch.Tensor:
    """A contiguous copy in PyTorch's layout."""
    if array.ndim == 1:
        return torch.from_numpy(array.copy())
    return torch.from_numpy(_reordering_weights(array.dtype, array.shape, True).result([array], None))
