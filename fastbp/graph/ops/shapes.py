"""Ops that move or reduce elements. Their axes count from 0 after the batch axis, if there is one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastbp.graph.ops.elementwise import MIXES_SAMPLES, broadcast
from fastbp.graph.values import Kind, Op, Shape, Value, product
from fastbp.support.checks import MAX_SIZE, one_of, strict_flag, whole_number


def _check_axis(axis: int, x: Value) -> None:
    whole_number(axis, "an axis", 0, len(x.shape) - 1)


def _with_size(shape: Shape, axis: int, size: int | None) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


@dataclass(frozen=True)
class View(Op):
    """The same elements in another shape, in which one size may be −1."""

    shape: tuple[int, ...]

    title = "reshape"

    def infer(self, x: Value) -> Sequence[Value]:
        sizes = [whole_number(size, "a size", -1, math.inf) for size in self.shape]
        if 0 in sizes or sizes.count(-1) > 1:
            raise ValueError(f"shape must hold positive sizes and at most one -1, got {self.shape}")
        total = product(x.shape)
        free = total and total // abs(math.prod(sizes))
        shape = tuple(free if size == -1 else size for size in sizes)
        if total is not None and math.prod(shape) != total:  # type: ignore[arg-type]
            raise ValueError(
                f"expected {'samples' if x.is_batch else 'an array'} that fill shape {self.shape}, got {x.shape}"
            )
        return [x.like(shape)]


@dataclass(frozen=True)
class Transpose(Op):
    axes: tuple[int, ...]

    def infer(self, x: Value) -> Sequence[Value]:
        if sorted(whole_number(axis, "an axis", 0) for axis in self.axes) != list(range(len(x.shape))):
            raise ValueError("it must name each axis once")
        return [x.like(tuple(x.shape[axis] for axis in self.axes))]


@dataclass(frozen=True)
class Slice(Op):
    """`key` has a position or a (start, stop, step) for each axis, and None for each new one."""

    key: tuple[Any, ...]

    title = "indexing"

    def spans(self, shape: Shape) -> list[range]:
        """What it takes along each axis."""
        spans = []
        for entry, size in zip((entry for entry in self.key if entry is not None), shape, strict=True):
            positions = range(size or MAX_SIZE)
            if isinstance(entry, tuple):
                spans.append(positions[slice(*entry)])
            else:
                position = positions[whole_number(entry, "an index", -len(positions), len(positions) - 1)]
                spans.append(range(position, position + 1))
        return spans

    def infer(self, x: Value) -> Sequence[Value]:
        lengths = iter([size and len(span) for span, size in zip(self.spans(x.shape), x.shape, strict=True)])
        sizes = [1 if entry is None else next(lengths) for entry in self.key]
        if 0 in sizes:
            raise ValueError("it would leave no elements")
        return [x.like(tuple(size for size, entry in zip(sizes, self.key, strict=True) if not isinstance(entry, int)))]


@dataclass(frozen=True)
class Pad(Op):
    """(x, the number to pad with)"""

    widths: tuple[tuple[int, int], ...]  # before and after, for each axis

    def interior(self) -> Slice:
        return Slice(tuple((before, -after or None, 1) for before, after in self.widths))

    def infer(self, x: Value, filler: Value) -> Sequence[Value]:
        if filler.constant is None or filler.shape or x.kind is not Kind.REAL:
            raise ValueError("it pads real numbers with one constant")
        extras = [
            whole_number(before, "a width", 0) + whole_number(after, "a width", 0) for before, after in self.widths
        ]
        return [x.like(tuple(size and size + extra for size, extra in zip(x.shape, extras, strict=True)))]


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int

    def infer(self, first: Value, *others: Value) -> Sequence[Value]:
        _check_axis(self.axis, first)
        inputs = first, *others
        if any((x.is_batch, x.kind) != (first.is_batch, first.kind) for x in others):
            raise ValueError("either all or none of them must be batches, and all of one type")
        rests = [_with_size(x.shape, self.axis, 1) for x in inputs]
        known = [set(sizes) - {None} for sizes in zip(*rests, strict=False)]
        if any(len(x.shape) != len(first.shape) for x in others) or any(len(sizes) > 1 for sizes in known):
            raise ValueError("the shapes may differ only along that axis")
        lengths = [x.shape[self.axis] for x in inputs]
        rest = tuple(min(sizes, default=None) for sizes in known)
        return [first.like(_with_size(rest, self.axis, None if None in lengths else sum(lengths)))]


@dataclass(frozen=True)
class Reduce(Op):
    function: str
    axes: tuple[int, ...]
    keeps_axes: bool = False

    @property
    def title(self) -> str:
        return self.function

    def infer(self, x: Value) -> Sequence[Value]:
        one_of(self.function, "a reduction", ("sum", "mean", "max"))
        for axis in self.axes:
            _check_axis(axis, x)
        if len(set(self.axes)) < len(self.axes) or x.kind is not Kind.REAL:
            raise ValueError("it takes real numbers, and each axis once")
        keeps_axes = strict_flag(self.keeps_axes, "keepdims")
        sizes = [(1 if axis in self.axes else size, axis) for axis, size in enumerate(x.shape)]
        return [x.like(tuple(size for size, axis in sizes if keeps_axes or axis not in self.axes))]


class SumOverBatch(Op):
    """The column sums of a batch, whose rows have this shape."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def infer(self, delta: Value) -> Sequence[Value]:
        return [Value(self.shape, is_batch=False)]


@dataclass(frozen=True)
class TakeAlong(Op):
    """(x, indices) → as `np.take_along_axis`"""

    axis: int

    title = "take_along_axis"

    def infer(self, x: Value, indices: Value) -> Sequence[Value]:
        _check_axis(self.axis, x)
        if len(indices.shape) != len(x.shape):
            raise ValueError(f"the indices must have as many axes as the array, or {MIXES_SAMPLES}")
        if x.kind is not Kind.REAL or indices.kind is Kind.MASK:
            raise ValueError("it takes real numbers at whole indices")
        lines = broadcast([value.like(_with_size(value.shape, self.axis, 1)) for value in (x, indices)], x.kind)
        return [lines.like(_with_size(lines.shape, self.axis, indices.shape[self.axis]))]

    def spread_shape(self, x: Shape, output: Shape) -> Shape:
        """That of x, once it is broadcast against the indices."""
        return _with_size(output, self.axis, x[self.axis])
