"""Moves tensors between PyTorch's layouts and fastbp's."""

from functools import lru_cache

import numpy as np
import torch

from fastbp.engine import parts_for
from fastbp.passes.transposing import transpose
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Program, thread_workspace
from fastbp.torch.operations import FIRST

LARGE = 2**14  # from here on, our transposing kernel beats PyTorch's strided copy


def channels_last(tensor: torch.Tensor, channels: str) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.movedim(1, -1) if channels == FIRST and tensor.ndim > 2 else tensor).contiguous().numpy()


def as_tensor(batch: np.ndarray, channels: str) -> torch.Tensor:
    return torch.from_numpy(np.moveaxis(batch, -1, 1) if channels == FIRST and batch.ndim > 2 else batch)


def _pytorch_view(array: np.ndarray) -> torch.Tensor:
    """(…, in, out) as (out, in, …)"""
    rank = array.ndim
    return torch.from_numpy(array.transpose(rank - 1, rank - 2, *range(rank - 2)) if rank > 1 else array)


@lru_cache(maxsize=256)
def _transposer(rows: int, columns: int, dtype: np.dtype, parts: int) -> Program:
    plan = Plan(1, dtype, parts)
    transpose(plan, plan.external("source"), plan.external("target"), rows, columns)
    return Program(plan)


def _copy(source: torch.Tensor, target: torch.Tensor, array: np.ndarray, shape: tuple[int, ...]) -> None:
    if array.ndim == 2 and array.size >= LARGE:
        program = _transposer(*shape, array.dtype, parts_for(8 * array.size))
        program.run(thread_workspace(), {"source": source.data_ptr(), "target": target.data_ptr()})
    else:
        target.copy_(source)


def read_parameter(tensor: torch.Tensor, array: np.ndarray) -> None:
    """Copies a PyTorch parameter into a network's array."""
    view = _pytorch_view(array)
    if tensor.shape != view.shape or tensor.dtype != view.dtype:
        raise ValueError(
            f"expected a parameter of {view.shape} and {view.dtype}, got {tensor.shape} and {tensor.dtype}"
        )
    _copy(tensor.detach().contiguous() if array.ndim == 2 else tensor.detach(), view, array, array.shape[::-1])


def to_parameter(array: np.ndarray) -> torch.Tensor:
    """A contiguous copy in PyTorch's layout."""
    view = _pytorch_view(array)
    tensor = torch.empty(view.shape, dtype=view.dtype)
    _copy(view, tensor, array, array.shape)
    return tensor
