"""Embeddings. Lookups go by samples. Each part takes its own rows of the gradient, so repeated ids cannot race."""

from collections.abc import Sequence

from fastbp.graph.ops.tables import TableGradient
from fastbp.graph.values import Shape
from fastbp.kernels import tables
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import WORD, Reference, Tensor, null


def look_up(plan: Plan, table: Tensor, ids: Tensor, y: Tensor) -> Tensor:
    rows, width = table.shape
    meaning = f"layer {plan.label.layer} got an id that is not a whole number from 0 to {rows - 1}"
    block = plan.rows(ids.size, width)
    pointers = block.of(ids), block.of(y)
    block.call(tables.look_up, table.data, rows, width, *pointers, block.count, plan.fault(meaning, ValueError))
    return y


def over_rows(plan: Plan, shape: Shape, marks: Reference | None) -> tuple[Block, tables.Rows]:
    block = plan.split(shape[0], tables.MARKS)
    return block, tables.Rows(block.first, block.count, shape[1], marks or null(WORD))


def table_gradient(plan: Plan, op: TableGradient, inputs: Sequence[Tensor], gradient: Tensor) -> Tensor:
    block, own = over_rows(plan, op.shape, op.marks)
    block.call(tables.clear_rows, gradient.data, own, moved=1)
    fixed = -1 if op.forward.fixed is None else op.forward.fixed
    for delta, ids in zip(inputs[::2], inputs[1::2], strict=True):
        arguments = delta.data, ids.data, plan.batch * ids.size, fixed, gradient.data, own
        block.call(tables.add_to_rows, *arguments, moved=3 * plan.capacity * delta.size)
    return gradient
