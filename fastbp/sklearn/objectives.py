"""scikit-learn's losses and optimizers, where they differ from PyTorch's."""

import math
from dataclasses import dataclass

import numpy as np

from fastbp.gradient_guard import sum_squares
from fastbp.kernels import losses, updates
from fastbp.model import Model
from fastbp.runtime.plan import STEP, Block, Label, Plan
from fastbp.runtime.symbols import Reference, reference
from fastbp.simd.bridge import Index
from fastbp.training.loss import Loss, LossSite
from fastbp.training.losses import CrossEntropy, ElementwiseLoss
from fastbp.training.optimizers import Adam


class _Penalised(Loss):
    """Adds α·‖W‖² / 2S, over the weights but not the biases, where S is the batch's total weight."""

    alpha: float

    def trace_penalty(self, plan: Plan, model: Model) -> None:
        def add_call(block: Block, first: Index, total: Reference) -> None:
            pointers = reference(model.values) + first, reference(model.gradients) + first
            block.call(updates.add_penalty, *pointers, block.count, self.alpha, result, total)

        result, plan.label = plan.external("losses", np.float64) + STEP * 2, Label("loss", "penalty")
        squares = sum_squares(plan, model, [name for name in model.trainable if name.endswith("weight")], add_call)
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

    def _trace(self, plan: Plan, site: LossSite) -> tuple[Block, losses.Weighting]:
        return self._trace_criterion(plan, site, self.criterion, 1 / site.z.channels)


def objective(output_activation: str, alpha: float) -> Loss:
    criteria = {"logistic": losses.CAPPED_LOGISTIC, "identity": losses.HALF_SQUARED, "exp": losses.POISSON}
    return LogLoss(alpha=alpha) if output_activation == "softmax" else SummedLoss(criteria[output_activation], alpha)


class UncorrectedAdam(Adam):
    corrects_eps = False
