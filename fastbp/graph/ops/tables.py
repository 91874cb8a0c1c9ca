"""Looking rows up in a table of weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastbp.graph.values import Kind, Op, Shape, Value
from fastbp.runtime.symbols import Reference


@dataclass(frozen=True)
class LookUp(Op):
    """(table, ids) → table[ids]. The row `fixed`, if there is one, gets no gradient."""

    fixed: int | None

    def infer(self, table: Value, ids: Value) -> Sequence[Value]:
        if ids.kind is Kind.MASK:
            raise ValueError("expected whole numbers as ids, got the results of a comparison")
        return [Value((*ids.shape, table.shape[1]), is_batch=ids.is_batch)]


@dataclass(frozen=True)
class TableGradient(Op):
    """(δ, ids) of one or more lookups → the gradient of their table, which has this shape.

    With `marks`, it goes where the last such gradient lies, and touches only the rows of the two: see `Arrays.marks`.
    """

    forward: LookUp
    shape: Shape
    marks: Reference | None = None

    def infer(self, *_: Value) -> Sequence[Value]:
        return [Value(self.shape, is_batch=False)]
