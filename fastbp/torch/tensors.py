"""Moves tensors between PyTorch's layouts and fastbp's."""

import math
from functools import lru_cache

import numpy as np
import torch

from fastbp.engine import parts_for
from fastbp.passes.transposing import reverse_axes
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Program, thread_workspace
from fastbp.runtime.symbols import address
from fastbp.torch.operations import FIRST


def channels_last(tensor: torch.Tensor, channels: str) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.movedim(1, -1) if channels == FIRST and tensor.ndim > 2 else tensor).contiguous().numpy()


def as_tensor(batch: np.ndarray, channels: str) -> torch.Tensor:
    return torch.from_numpy(np.moveaxis(batch, -1, 1) if channels == FIRST and batch.ndim > 2 else batch)


@lru_cache(maxsize=256)
def _reverser(shape: tuple[int, int, int], dtype: np.dtype, parts: int) -> Program:
    plan = Plan(1, dtype, parts)
    reverse_axes(plan, plan.external("source"), shape, plan.external("target"))
    return Program(plan)


def _reverse(source: int, target: int, shape: tuple[int, int, int], dtype: np.dtype) -> None:
    _reverser(shape, dtype, parts_for(8 * math.prod(shape))).launch(thread_workspace(), [source, target])


def _three_axes(array: np.ndarray) -> tuple[int, int, int]:
    """(taps, in, out)"""
    return math.prod(array.shape[:-2]), array.shape[-2], array.shape[-1]


def _pytorch_shape(array: np.ndarray) -> tuple[int, ...]:
    return (*array.shape[:-3:-1], *array.shape[:-2])


def read_parameter(tensor: torch.Tensor, array: np.ndarray) -> None:
    """Copies a PyTorch parameter into a network's array."""
    source = np.ascontiguousarray(tensor.detach().numpy())
    if (source.shape, source.dtype) != (expected := (_pytorch_shape(array), array.dtype)):
        raise ValueError(f"expected a parameter of {expected}, got {source.shape, source.dtype}")
    if array.ndim == 1:
        array[:] = source
    else:
        _reverse(address(source), address(array), _three_axes(array)[::-1], array.dtype)


def to_parameter(array: np.ndarray) -> torch.Tensor:
    """A contiguous copy in PyTorch's layout."""
    if array.ndim == 1:
        return torch.from_numpy(array.copy())
    tensor = torch.empty(_pytorch_shape(array), dtype=getattr(torch, array.dtype.name), device="cpu")
    _reverse(address(array), tensor.data_ptr(), _three_axes(array), array.dtype)
    return tensor
