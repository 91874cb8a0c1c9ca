"""scikit-learn's losses and optimizers, where they differ from PyTorch's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbp.kernels import losses, updates
from fastbp.network.arrays import Arrays
from fastbp.network.gradient_guard import Squares, block_over, spans
from fastbp.runtime.loops import Label
from fastbp.runtime.plan import STEP, Block, Plan
from fastbp.runtime.symbols import reference
from fastbp.training.base_loss import BaseLoss
from fastbp.training.kernel_loss import Operands
from fastbp.training.losses import CrossEntropy, ElementwiseLoss
from fastbp.training.optimizers import Adam


class _Penalised(BaseLoss):
    """Adds α·‖W‖² / 2S, over the dense layers' weights, where S is the batch's total weight."""

    alpha: float

    def add_penalty(self, plan: Plan, arrays: Arrays, names: Sequence[str]) -> None:
        result, gradients = plan.external("losses", np.float64).within(0, 2) + STEP * 2, reference(arrays.gradients)
        plan.label = Label("loss", "penalty")
        pieces = spans(arrays, {name: 0 for name in names if len(arrays.slots[name].shape) == 2})
        squares = Squares(plan, len(pieces))
        for span in pieces:
            block = block_over(plan, arrays, span, gradients)
            pointers = span.of(reference(arrays.values), block), span.of(gradients, block)
            block.call(
                updates.add_penalty, *pointers, block.count, self.alpha, result, squares.own(block), block.resumed
            )
        plan.split(1).call(updates.settle_penalty, *squares.norm, self.alpha, result)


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
        setting = 1 / operands.z.channels if self.criterion == losses.HALF_SQUARED else 1
        return self.add_criterion(plan, operands, self.criterion, setting)

    def _pickled_state(self) -> dict[str, Any]:
        return {"criterion": self.criterion.name, "alpha": self.alpha}

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        name = getattr(state["criterion"], "name", state["criterion"])  # format 1 held the object
        vars(self).update(state, criterion=losses.Criterion(name))


CRITERIA = {
    "log_loss": losses.CAPPED_LOGISTIC,
    "squared_error": losses.HALF_SQUARED,
    "poisson": losses.POISSON,
    "absolute_error": losses.ABSOLUTE,
    "huber": losses.HUBER,
}


def loss_for(mlp: Any) -> BaseLoss:
    alpha = 0.0 if mlp.solver == "adamw" else float(mlp.alpha)  # that shrinks the weights itself
    if mlp.out_activation_ == "softmax":
        return LogLoss(alpha=alpha)
    keeps_poisson = mlp.out_activation_ == "exp"  # a warm start keeps the output's activation, whatever the loss
    name = "poisson" if keeps_poisson else "squared_error" if mlp.loss == "poisson" else mlp.loss
    return SummedLoss(CRITERIA[name], alpha)


class UncorrectedAdam(Adam):
    corrects_eps = False
