"""What a graph is made of."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastbp.runtime.loops import Label

type Shape = tuple[Any, ...]  # whole numbers, and None for a size that may change from call to call


class Kind(Enum):
    """The type of a value's elements."""

    REAL = "real"  # the network's float type
    WIDE = "float64"
    INDEX = "int64"
    OFFSET = "int32"  # within a window
    MASK = "uint8"

    def dtype(self, real: np.dtype) -> np.dtype:
        return real if self is Kind.REAL else np.dtype(self.value)


class Value:
    """A batch of samples of this shape or, like a weight, a single array. It equals only itself."""

    __slots__ = "constant", "is_batch", "kind", "shape"

    def __init__(
        self, shape: Shape, kind: Kind = Kind.REAL, is_batch: bool = True, constant: np.ndarray | None = None
    ) -> None:
        self.shape = shape
        self.kind = kind
        self.is_batch = is_batch
        self.constant = constant

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self, shape: Shape | None = None, kind: Kind | None = None) -> Value:
        return Value(self.shape if shape is None else shape, kind or self.kind, self.is_batch)

    def __repr__(self) -> str:
        """Its shape as NumPy would print it, with n for the batch size."""
        return str((0, *self.shape)).replace("0", "n", 1) if self.is_batch else str(self.shape)


class Op:
    """An operation with its settings. `gradients.py` has each one's gradient, and `lowering/` its kernel calls."""

    has_effect: ClassVar[bool] = False  # it matters even if nothing reads its outputs

    @property
    def title(self) -> str:
        return type(self).__name__.lower()

    def infer(self, *inputs: Any) -> Sequence[Value]:
        """New values for its outputs. Only the first has a gradient; the others are by-products, made if they are read.

        Raises ValueError if it cannot take these inputs.
        """
        raise NotImplementedError


class Node(NamedTuple):
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    label: Label


class Graph(NamedTuple):
    """Each node comes after those that make its inputs."""

    inputs: list[Value]
    weights: dict[str, Value]
    nodes: list[Node]
    outputs: list[Value]


def count_readers(nodes: Iterable[Node], kept: Iterable[Value] = ()) -> Counter[Value]:
    """A value that is `kept` has one more reader, outside these nodes."""
    return Counter([*kept, *(value for node in nodes for value in node.inputs)])


def pruned(nodes: Sequence[Node], kept: Iterable[Value] = ()) -> list[Node]:
    """Only the nodes that lead to an effect or to a kept value."""
    needed, found = set(kept), []
    for node in reversed(nodes):
        if node.op.has_effect or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            found.append(node)
    return found[::-1]


def product(sizes: Iterable[int | None]) -> int | None:
    """None if any size is."""
    known = list(sizes)
    return None if None in known else math.prod(known)  # type: ignore[arg-type]
