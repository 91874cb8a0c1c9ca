"""New tensors for kernels to write: results, and the workspace that lasts from forward to backward."""

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch._C._dynamo.guards import _empty_strided_cpu as allocate  # Inductor's: a third of `torch.empty`'s time

from fastbp.runtime.workspace import Workspace
from fastbp.torch.held import Dims

POOLED_BYTES = 2**18  # a larger block might come as fresh pages from the system each time


def order_of(tensor: torch.Tensor) -> Dims:
    """Its dims, from the outermost in memory."""
    return tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


class Blank(NamedTuple):
    """The arguments of `allocate`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Blank:
        return Blank(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @staticmethod
    def like(tensor: torch.Tensor, order: Sequence[int], dtype: torch.dtype) -> Blank:
        """Without gaps, and with its dims in this order. A dim of one cell keeps its stride, which means nothing."""
        strides, stride = list(tensor.stride()), 1
        for dim in (dim for dim in reversed(order) if tensor.shape[dim] > 1):
            strides[dim], stride = stride, stride * tensor.shape[dim]
        return Blank(tuple(tensor.shape), tuple(strides), dtype)

    def holding(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself if it lies so, or else a copy."""
        if tensor.shape != self.shape:
            raise ValueError(f"fastbp's backend expected a tensor of shape {self.shape}, got {tuple(tensor.shape)}")
        if tensor.stride() == self.strides and tensor.dtype == self.dtype and tensor.data_ptr() and not tensor.is_neg():
            return tensor
        return allocate(*self).copy_(tensor)


class Pool:
    """Large blocks come back to it once PyTorch has let go of them, for fresh pages cost more than filling them."""

    def __init__(self) -> None:
        self._idle: list[Workspace] = []

    def bytes(self, size: int) -> torch.Tensor:
        if size < POOLED_BYTES:
            return allocate((size,), (1,), torch.uint8)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace()
        workspace.reserve(size)
        memory = workspace.memory[:size]
        weakref.finalize(memory, self._idle.append, workspace)
        return torch.from_numpy(memory)

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        storage = self.bytes(math.prod(shape) * dtype.itemsize).untyped_storage()
        return allocate((0,), (1,), dtype).set_(storage, 0, shape, strides)
