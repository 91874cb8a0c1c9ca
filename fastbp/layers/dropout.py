"""Dropout."""

from dataclasses import dataclass

from fastbp.graph.ops.randomness import Drop
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.layers.base import Layer, Scope
from fastbp.support.checks import real_number


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each element with probability p and scales the others by 1 / (1 − p)."""

    p: float = 0.5

    def __post_init__(self) -> None:
        self._settle(p=real_number(self.p, "p", 0, 1))

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return emit(Drop(self.p), x)
