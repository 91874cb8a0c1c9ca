"""Losses that have a kernel of their own, which finds the terms and their gradient in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastbp.data.rows import Rows
from fastbp.data.structure import SINGLE, Structure
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Op, Shape, Value
from fastbp.kernels import losses
from fastbp.lowering.job import Job
from fastbp.lowering.rules import Request, Results, lower
from fastbp.lowering.shares import Shares
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Reference, Tensor, null
from fastbp.training.base_loss import BAD_LOSS, BaseLoss, Layout, Seeds, Slot


class Operands(NamedTuple):
    z: Tensor
    y: Tensor
    weights: Tensor | None
    gradient: Tensor
    total: Reference  # each part's own

    def rows(
        self, plan: Plan, size: int, terms: int, column_weights: np.ndarray, by_label: bool = False
    ) -> tuple[Block, losses.Outputs, losses.Weighting]:
        """A loop over rows of `size` outputs, each of which counts as `terms` in the mean."""
        per_sample = self.z.size // size
        count = plan.batch * per_sample
        repeat = per_sample // (self.weights.size if self.weights else 1)
        row_weights = self.weights.data if self.weights else null(plan.dtype)
        is_weighted = self.weights or by_label
        total = plan.buffer(1, np.float64) if is_weighted else null(np.float64)
        weighting = losses.Weighting(row_weights, 0, repeat, column_weights.astype(plan.dtype), total, count * terms)
        if is_weighted:
            labels = self.y.data if by_label else null(plan.dtype)
            plan.split(1).call(losses.total_weight, weighting, labels, size, count, terms)
        block = plan.rows(per_sample, size)
        rows = losses.Outputs(block.of(self.z), block.of(self.gradient), block.count, size, self.total, block.resumed)
        return block, rows, weighting._replace(first=block.sample * per_sample + block.first)


class KernelLoss(BaseLoss):
    def check_targets(self, arrays: Sequence[Rows], structure: Structure, outputs: Layout) -> Layout:
        shapes = (self.target_shape(arrays[0], outputs.shapes[0] or (1,)),)
        return Layout(SINGLE, shapes, shapes)

    def target_shape(self, y: Rows, shape: Shape) -> Shape:
        y.expect_samples_of(shape)
        return shape

    def weight_shape(self, outputs: Layout) -> Shape:
        return outputs.shapes[0][:-1] or (1,)

    def add_to(self, job: Job, outputs: Sequence[Symbolic], slot: Slot, is_training: bool) -> Seeds:
        (z,) = outputs
        return [(z, emit(Weigh(self, slot), z, *slot.targets(job), *slot.weights(job)))]

    def add_calls(self, plan: Plan, operands: Operands) -> tuple[Block, losses.Weighting]:
        raise NotImplementedError


class Weigh(Op):
    """(z, y) or (z, y, weights) → the gradient of the mean loss, which goes to the slot."""

    has_effect = True

    def __init__(self, loss: KernelLoss, slot: Slot) -> None:
        self.loss = loss
        self.slot = slot

    def infer(self, z: Value, *_: Value) -> Sequence[Value]:
        return [z.like()]


@lower.register
def _(op: Weigh, request: Request, z: Tensor, y: Tensor, weights: Tensor | None = None) -> Results:
    plan, gradient = request.plan, request.new()
    totals = Shares(plan, 1, np.float64)
    block, weighting = op.loss.add_calls(plan, Operands(z, y, weights, gradient, totals.own))
    sums = totals.data, totals.stride, block.parts
    plan.split(1).call(losses.settle_loss, *sums, weighting, op.slot.result(plan), plan.fault(BAD_LOSS))
    return [gradient]
