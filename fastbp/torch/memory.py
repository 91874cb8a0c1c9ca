"""New tensors for kernels to write: results, and the workspace that lasts from forward to backward."""

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch._C._dynamo.guards import _empty_strided_cpu as allocate  # Inductor's: a third of `torch.empty`'s time

from fastbp.runtime.workspace import Workspace

POOLED_BYTES = 2**18  # a larger block might come as fresh pages from the system each time


class Blank(NamedTuple):
    """The arguments of `allocate`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Blank:
        order = (0, *range(2, len(shape)), 1) if channels_last else tuple(range(len(shape)))
        return Blank(tuple(shape), torch.empty_permuted(shape, order, device="meta").stride(), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return tensor if tensor.stride() == strides else allocate(tuple(tensor.shape), strides, tensor.dtype).copy_(tensor)


class Tapes:
    """Workspaces as tensors, which autograd keeps for as long as a backward pass may come."""

    def __init__(self) -> None:
        self._idle: list[Workspace] = []

    def take(self, size: int) -> torch.Tensor:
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
