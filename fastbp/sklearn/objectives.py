"""scikit-learn's losses and optimizers, where they differ from PyTorch's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbp.kernels import losses, updates
from fastbp.network.arrays import Arrays
from fastbp.network.gradient_guard import Span, sum_squares
from fastbp.runtime.loops import Label
from fastbp.runtime.plan import STEP, Block, Plan
from fastbp.runtime.symbols import Reference, reference
from fastbp.training.base_loss import BaseLoss
from fastbp.training.kernel_loss import Operands
from fastbp.training.losses import CrossEntropy, ElementwiseLoss
from fastbp.training.optimizers import Adam


class _Penalised(BaseLoss):
    """Adds α·‖W‖² / 2S, over the weights but not the biases, where S is the batch's total weight."""

    alpha: float

    def add_penalty(self, plan: Plan, arrays: Arrays, names: Sequence[str]) -> None:
        def add_call(block: Block, span: Span, total: Reference) -> None:
            pointers = (span.of(reference(flat), block) for flat in (arrays.values, arrays.gradients))
            block.call(updates.add_penalty, *pointers, block.count, self.alpha, result, total, block.resumed)

        result = plan.external("losses", np.float64).within(0, 2) + STEP * 2
        plan.label = Label("loss", "penalty")
        squares = sum_squares(
            plan, arrays, [name for name in names if name.endswith("weight")], reference(arrays.gradients), add_call
        )
        plan.split(1).call(updates.settle_penalty, *squares, self.alpha, result)


@dataclass(frozen=True)
class LogLoss(_Penalised, CrossEntropy):
    alpha: float = 0.0

    def _ceiling(self, dtype: np.dtype) -> float:
        return -math.log(np.finfo(dtype).eps)  # scikit-learn clips the probabilities


@dataclass(frozen=True)
class SummedLoss(_Penalised, ElementwiseLoss):
    """Gradients are summed over the outputs. So are the terms, but for the squared error's, which are averaged."""

    criterion: losses.Criterion
    alpha: float

    averages_outputs = False

    def add_calls(self, plan: Plan, operands: Operands) -> tuple[Block, losses.Weighting]:
        return self.add_criterion(plan, operands, self.criterion, 1 / operands.z.channels)

    def _pickled_state(self) -> dict[str, Any]:
        return {"criterion": self.criterion.name, "alpha": self.alpha}

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        name = getattr(state["criterion"], "name", state["criterion"])  # format 1 held the object
        vars(self).update(state, criterion=losses.Criterion(name))


def loss_for(output_activation: str, alpha: float) -> BaseLoss:
    criteria = {"logistic": losses.CAPPED_LOGISTIC, "identity": losses.HALF_SQUARED, "exp": losses.POISSON}
    return LogLoss(alpha=alpha) if output_activation == "softmax" else SummedLoss(criteria[output_activation], alpha)


class UncorrectedAdam(Adam):
    corrects_eps = False
