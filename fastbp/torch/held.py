"""A tensor of PyTorch's as a value of fastbp's graph.

Permutes, reshapes and expansions only relabel it. Its elements move once an operation needs them in another order.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np

from fastbp.graph.ops.elementwise import Broadcast
from fastbp.graph.ops.shapes import Transpose, View
from fastbp.graph.symbolic import Symbolic, emit, symbolic
from fastbp.graph.values import Shape

type Dims = tuple[int, ...]  # PyTorch's numbers for axes
MIXES_SAMPLES = "it works across the samples of a batch"


class Unsupported(Exception):
    """The message says why."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def replaced(sizes: Shape, dim: int, size: int) -> Shape:
    return *sizes[:dim], size, *sizes[dim + 1 :]


def channels_last(rank: int) -> Dims:
    return (0, *range(2, rank), 1)[:rank]


def _viewed(x: Symbolic, shape: Shape) -> Symbolic:
    return x if x.value.shape == shape else emit(View(shape), x)


@dataclass(eq=False)
class Held:
    """One sample of `tensor` has the elements of an array of `sizes`, whose dims lie in memory in this `order`.

    `sizes` are those of `shape`, but 1 where it is only expanded, and divided by the batch size along `batch_dim`. A
    weight has no such dim, and neither has a batch of one sample.
    """

    tensor: Symbolic
    shape: Shape
    sizes: Shape
    order: Dims
    batch_dim: int | None = None
    _transposes: dict[Dims, Symbolic] = field(default_factory=dict, init=False)

    @staticmethod
    def of(tensor: Symbolic, shape: Shape, order: Dims) -> Held:
        """If it is a batch, its samples lie along the first dim."""
        if not tensor.value.is_batch or shape[0] == 1:
            return Held(tensor, shape, shape, order)
        return Held(tensor, shape, (1, *shape[1:]), order, 0)

    @staticmethod
    def filled(shape: Sequence[int], number: float) -> Held:
        return Held(symbolic(number), tuple(shape), (1,) * len(shape), tuple(range(len(shape))))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_batch(self) -> bool:
        return self.tensor.value.is_batch

    def dim(self, dim: int) -> int:
        """Counted from the front. It must lie within a sample."""
        require(self.ndim and dim % self.ndim != self.batch_dim, MIXES_SAMPLES)
        return dim % self.ndim

    def long(self, dims: Iterable[int]) -> Dims:
        """Only these dims have a place in memory."""
        return tuple(dim for dim in dims if self.sizes[dim] > 1)

    def axes(self, *wanted: int) -> Dims:
        """Its dims in the order of memory, without the one that holds nothing but the batch."""
        spare = self.batch_dim or 0
        return tuple(dim for dim in self.order if dim != spare or self.sizes[dim] > 1 or dim in wanted)

    def arranged(self, dims: Sequence[int], shape: Shape | None = None) -> Symbolic:
        """With these dims in this order, and then perhaps in another shape."""
        now, wanted, x = self.long(self.order), self.long(dims), self.tensor
        if now != wanted:
            if wanted not in self._transposes:
                plain = _viewed(x, tuple(self.sizes[dim] for dim in now))
                self._transposes[wanted] = emit(Transpose(tuple(map(now.index, wanted))), plain)
            x = self._transposes[wanted]
        return _viewed(x, tuple(self.sizes[dim] for dim in dims) if shape is None else shape)

    def holding(self, y: Symbolic, dims: Sequence[int]) -> Held:
        """The result of an operation on `arranged(dims)`, which may have changed their sizes."""
        shape, sizes = list(self.shape), list(self.sizes)
        for dim, size in zip(dims, y.value.shape, strict=True):
            if size != sizes[dim]:
                shape[dim] = sizes[dim] = size
        order = *(dim for dim in self.order if dim not in dims), *dims
        return Held(y, tuple(shape), tuple(sizes), order, self.batch_dim)

    def as_batch_like(self, other: Held) -> Held:
        """The same for every sample, if the other is a batch."""
        if self.is_batch or not other.is_batch:
            return self
        sizes = self.sizes
        if (dim := other.batch_dim) is not None:
            require(sizes[dim] == 1, MIXES_SAMPLES)
            sizes = replaced(sizes, dim, other.sizes[dim])
        return self._spread(sizes, is_batch=True, batch_dim=dim)

    def _spread(self, sizes: Shape, is_batch: bool, batch_dim: int | None) -> Held:
        spread = emit(Broadcast(tuple(sizes[dim] for dim in self.order), is_batch), self.arranged(self.order))
        return Held(spread, self.shape, sizes, self.order, batch_dim)

    def whole(self) -> Held:
        """With all its elements in memory."""
        sizes = tuple(own if dim == self.batch_dim else self.shape[dim] for dim, own in enumerate(self.sizes))
        return self if sizes == self.sizes else self._spread(sizes, self.is_batch, self.batch_dim)

    def permuted(self, dims: Sequence[int]) -> Held:
        dims = [dim % self.ndim for dim in dims]
        shape, sizes = (tuple(each[dim] for dim in dims) for each in (self.shape, self.sizes))
        batch_dim = None if self.batch_dim is None else dims.index(self.batch_dim)
        return Held(self.tensor, shape, sizes, tuple(map(dims.index, self.order)), batch_dim)

    def expanded(self, shape: Sequence[int]) -> Held:
        if (extra := len(shape) - self.ndim) == 0 and tuple(shape) == self.shape:
            return self
        order = *range(extra), *(dim + extra for dim in self.order)
        batch_dim = None if self.batch_dim is None else self.batch_dim + extra
        return Held(self.tensor, tuple(shape), (1,) * extra + self.sizes, order, batch_dim)

    def _batch_within(self, shape: Shape) -> tuple[int | None, Shape]:
        """The batch's dim after a reshape, and the sizes of a sample."""
        if self.batch_dim is None:
            return None, shape
        batch, outer = self.shape[self.batch_dim] // self.sizes[self.batch_dim], math.prod(self.shape[: self.batch_dim])
        for dim, size in enumerate(shape):
            if math.prod(shape[:dim]) == outer and size % batch == 0:
                return dim, replaced(shape, dim, size // batch)
        raise Unsupported(MIXES_SAMPLES)

    def reshaped(self, shape: Sequence[int]) -> Held:
        """Dims that are joined or split must lie side by side in memory. All others stay where they are."""
        if (shape := tuple(shape)) == self.shape:
            return self
        if math.prod(self.sizes) == 1 and self.batch_dim is None:
            return Held(self.tensor, shape, (1,) * len(shape), tuple(range(len(shape))))
        x = self.whole()
        batch_dim, sizes = x._batch_within(shape)
        blocks = sorted(_blocks(x.sizes, sizes), key=lambda block: x.order.index(block[0][-1]))
        old, new = (tuple(dim for block in blocks for dim in block[side]) for side in (0, 1))
        tensor = x.tensor if old == x.long(x.order) else x.arranged(old)
        return Held(tensor, shape, sizes, (*(dim for dim, size in enumerate(sizes) if size == 1), *new), batch_dim)

    def on_rows(self, dim: int, function: Callable[[Symbolic], Symbolic]) -> Held:
        """For a function along the last axis. The other dims keep their order."""
        x, dim = self.whole(), self.dim(dim)
        dims = *(other for other in x.axes() if other != dim), dim
        is_ready = x.long(dims) == x.long(x.order) and x.tensor.value.shape[-1:] == (x.sizes[dim],)
        y = function(x.tensor if is_ready else x.arranged(dims))
        shape, sizes = (replaced(each, dim, y.value.shape[-1]) for each in (x.shape, x.sizes))
        return Held(y, shape, sizes, (*(other for other in x.order if other != dim), dim), x.batch_dim)

    def as_images(self) -> Symbolic:
        """A batch of (…, channels), where PyTorch has (batch, channels, …)."""
        x = self.whole()
        require(x.is_batch and not x.batch_dim and x.sizes[0] == 1, "its first axis is not the batch")
        return x.arranged(channels_last(self.ndim)[1:])

    def on_images(self, function: Callable[[Symbolic], Symbolic]) -> Held:
        y = function(self.as_images())
        *positions, channels = y.value.shape
        return Held.of(y, (self.shape[0], channels, *positions), channels_last(self.ndim))


def _blocks(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dims that hold the same elements before and after a reshape."""
    ends = [list(accumulate(sizes, mul)) for sizes in (old, new)]
    shared = sorted(set(ends[0]) & set(ends[1]) - {1})
    blocks: list[tuple[list[int], list[int]]] = [([], []) for _ in shared]
    for side, sizes in enumerate((old, new)):
        for dim in (dim for dim, size in enumerate(sizes) if size > 1):
            blocks[np.searchsorted(shared, ends[side][dim])][side].append(dim)
    return blocks


def largest(tensors: Sequence[Held]) -> Held:
    """The one whose order the others should take."""
    require(len({x.batch_dim for x in tensors} - {None}) <= 1, MIXES_SAMPLES)
    return max(tensors, key=lambda x: (x.is_batch, math.prod(x.sizes)))


def combine(function: Callable[..., Any], *operands: Any) -> Held:
    """An element-wise function of tensors and numbers, with broadcasting."""
    shape = np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Held)))
    operands = tuple(x.expanded(shape) if isinstance(x, Held) else x for x in operands)
    tensors = [x for x in operands if isinstance(x, Held)]
    leader = largest(tensors)
    if leader.batch_dim is not None:
        require(all(x.is_batch or x.sizes[leader.batch_dim] == 1 for x in tensors), MIXES_SAMPLES)
    result = replace(leader, sizes=tuple(map(max, zip(*(x.sizes for x in tensors), strict=True))))
    arrays = [x for x in tensors if x.is_batch or math.prod(x.sizes) > 1]
    # A reshape would stand in the way of fusion, so the leader keeps its shape if it can.
    common = leader.tensor.value.shape if all(x.sizes == leader.sizes for x in arrays) else None

    def aligned(x: Any) -> Any:
        if not isinstance(x, Held):
            return x
        return x.arranged(result.axes(), common) if x in arrays else x.arranged((), ())

    return replace(result, tensor=function(*map(aligned, operands)))
