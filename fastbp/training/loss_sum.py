"""Sums and multiples of losses on one output, such as `CrossEntropy() + 0.5 * Dice()`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastbp.data.rows import Rows
from fastbp.data.structure import Structure
from fastbp.graph.symbolic import Symbolic, emit_all
from fastbp.graph.values import Op, Shape, Value
from fastbp.kernels import losses
from fastbp.lowering.job import Job
from fastbp.lowering.rules import Request, Results, lower
from fastbp.runtime.symbols import Reference
from fastbp.support.checks import real_number
from fastbp.training.base_loss import BAD_LOSS, BaseLoss, Layout, Seeds, Slot
from fastbp.training.losses import IGNORED, LabelLoss


@dataclass(frozen=True)
class LossSum(BaseLoss):
    """Σ factor·loss, for `terms` of (factor, loss). All get the same targets, and ignore the same label."""

    terms: tuple[tuple[float, BaseLoss], ...]

    def __post_init__(self) -> None:
        terms = [(real_number(factor, "a loss's factor"), loss) for factor, loss in self.terms]
        if not (terms and all(isinstance(loss, BaseLoss) and loss.parts() == ((1, loss),) for _, loss in terms)):
            raise ValueError(f"a sum of losses takes fastbp's losses, got {self.terms!r}")
        ignored = {loss.ignore_index for _, loss in terms if isinstance(loss, LabelLoss)} - {IGNORED}
        if len(ignored) > 1:
            raise ValueError(f"the losses of a sum must have the same ignore_index, got {sorted(ignored)}")
        self._settle(terms=tuple((factor, _ignoring(loss, *ignored)) for factor, loss in terms))

    def __repr__(self) -> str:
        return " + ".join(repr(loss) if factor == 1 else f"{factor} * {loss!r}" for factor, loss in self.terms)

    def parts(self) -> tuple[tuple[float, BaseLoss], ...]:
        return self.terms

    @property
    def takes_logits(self) -> bool:  # type: ignore[override]
        return any(loss.takes_logits for _, loss in self.terms)

    @property
    def needs_targets(self) -> bool:  # type: ignore[override]
        return any(loss.needs_targets for _, loss in self.terms)

    def has_separate_classes(self, outputs: int) -> bool:
        return any(loss.has_separate_classes(outputs) for _, loss in self.terms)

    def target_shape(self, y: Rows, shape: Shape) -> Shape:
        first, *_ = (loss.target_shape(y, shape) for _, loss in self.terms)
        return first

    def check_targets(self, arrays: Sequence[Rows], structure: Structure, outputs: Layout) -> Layout:
        layouts = tuple(loss.check_targets(arrays, structure, outputs) for _, loss in self.terms)
        return layouts[0]._replace(of_terms=layouts)

    def weight_shape(self, outputs: Layout) -> Shape:
        return min((loss.weight_shape(outputs) for _, loss in self.terms), key=len)

    def prepare_to_save(self, outputs: Layout) -> None:
        for _, loss in self.terms:
            loss.prepare_to_save(outputs)

    def add_to(self, job: Job, outputs: Sequence[Symbolic], slot: Slot, is_training: bool) -> Seeds:
        results, seeds = job.plan.buffer(2 * len(self.terms), np.float64), []
        for number, ((factor, loss), layout) in enumerate(zip(self.terms, slot.form.layout.of_terms, strict=True)):
            own = slot._replace(form=slot.form._replace(layout=layout), room=results + 2 * number)
            seeds += [(y, delta * factor) for y, delta in loss.add_to(job, outputs, own, is_training)]
        emit_all(_AddUp(results, np.array([factor for factor, _ in self.terms]), slot))
        return seeds


def _ignoring(loss: Any, label: int = IGNORED) -> BaseLoss:
    return replace(loss, ignore_index=label) if isinstance(loss, LabelLoss) else loss


@dataclass
class _AddUp(Op):
    """The terms' results go to the slot."""

    results: Reference
    factors: np.ndarray
    slot: Slot

    has_effect = True

    def infer(self) -> Sequence[Value]:
        return []


@lower.register
def _(op: _AddUp, request: Request) -> Results:
    plan = request.plan
    arguments = op.results, op.factors, len(op.factors), op.slot.result(plan), plan.fault(BAD_LOSS)
    plan.split(1).call(losses.add_losses, *arguments)
    return []
