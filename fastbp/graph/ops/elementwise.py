"""Ops in which each element of the output follows from the inputs' elements at the same place."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from fastbp.graph.values import Kind, Node, Op, Shape, Value
from fastbp.kernels.activations import Elementwise, Nonlinearity

MIXES_SAMPLES = "it would mix the samples of a batch"
REAL, MASK = Kind.REAL, Kind.MASK


class Signature(NamedTuple):
    operands: tuple[Kind | None, ...]  # None takes any
    result: Kind


def _all(names: str, *operands: Kind, result: Kind = REAL) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), Signature(operands, result))


# All but the last two have NumPy's names and meanings.
SIGNATURES = {
    **_all("absolute cos exp expm1 log log1p negative sign sin sqrt tanh", REAL),
    **_all("add divide maximum minimum multiply power subtract", REAL, REAL),
    **_all("equal greater greater_equal less less_equal not_equal", REAL, REAL, result=MASK),
    **_all("logical_and logical_or logical_xor", MASK, MASK, result=MASK),
    **_all("logical_not", MASK, result=MASK),
    **_all("clip", REAL, REAL, REAL),
    **_all("where", MASK, REAL, REAL),
    "epsilon": Signature((REAL,), REAL),  # times the machine epsilon of the float type
    "real": Signature((None,), REAL),
}


def broadcast(values: Sequence[Value], kind: Kind) -> Value:
    """NumPy's broadcasting, in which the batch axis must meet only itself."""
    rank = max(len(value.shape) for value in values)
    if any(value.is_batch and len(value.shape) != rank for value in values):
        raise ValueError(f"{MIXES_SAMPLES}, for the batch axis meets another: add axes with None, as in t[:, None]")
    shape = []
    for sizes in zip_longest(*(value.shape[::-1] for value in values), fillvalue=1):
        known = set(sizes) - {1, None}
        if len(known) > 1:
            raise ValueError("the shapes do not broadcast")
        shape.append(known.pop() if known else None if None in sizes else 1)
    return Value(tuple(shape[::-1]), kind, any(value.is_batch for value in values))


class ElementwiseOp(Op):
    """All of its outputs have one shape."""


@dataclass(frozen=True)
class Apply(ElementwiseOp):
    function: str

    @property
    def title(self) -> str:
        return self.function

    def infer(self, *inputs: Value) -> Sequence[Value]:
        operands, result = SIGNATURES[self.function]
        if any(kind not in (None, value.kind) for kind, value in zip(operands, inputs, strict=True)):
            raise ValueError("an operand has the wrong type")
        return [broadcast(inputs, result)]


class StopGradient(ElementwiseOp):
    def infer(self, x: Value) -> Sequence[Value]:
        return [x.like()]


@dataclass(frozen=True)
class Broadcast(ElementwiseOp):
    shape: Shape
    is_batch: bool

    def infer(self, x: Value) -> Sequence[Value]:
        return [broadcast([x, Value(self.shape, is_batch=self.is_batch)], x.kind)]


@dataclass(frozen=True, eq=False)
class Activate(ElementwiseOp):
    """z → (f(z), f′(z), a mask that tells f′ as much as f(z) does). `name` and `settings` are its layer's."""

    f: Nonlinearity
    name: str
    settings: dict

    def infer(self, z: Value) -> Sequence[Value]:
        return z.like(), z.like(), z.like(kind=MASK)


class Hadamard(ElementwiseOp):
    """(δ, saved) → δ ⊙ slope(saved)"""

    def __init__(self, slope: Elementwise) -> None:
        self.slope = slope

    def infer(self, delta: Value, saved: Value) -> Sequence[Value]:
        return [delta.like()]


class Fused(Op):
    """Element-wise nodes of one shape, which take one pass over memory."""

    def __init__(self, members: list[Node]) -> None:
        self.members = members
