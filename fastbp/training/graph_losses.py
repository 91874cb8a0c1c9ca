"""Losses on logits that are written on tensors, so that their gradients follow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastbp.graph.ops.norms import ToLogProbabilities, ToProbabilities
from fastbp.graph.ops.shapes import View
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.layers.activations import Sigmoid
from fastbp.lowering.job import Job
from fastbp.support.checks import real_number
from fastbp.training.base_loss import Seeds, Slot
from fastbp.training.losses import IGNORED, LabelLoss
from fastbp.training.tensor_loss import mean_of


class _OnTensors(LabelLoss):
    def add_to(self, job: Job, outputs: Sequence[Symbolic], slot: Slot, is_training: bool) -> Seeds:
        z: Any
        y: Any
        (z,), (y,), weights = outputs, slot.targets(job), slot.weights(job)
        if not z.value.shape:
            z = z[:, None]
        if y.shape[-1] != z.shape[-1]:
            y = (y == np.arange(z.shape[-1])).astype(float)
        spread = None
        if weights:  # padding may hold NaN or an ignored label, which a weight of 0 would not stop
            pixels = z.value.shape[:-1]
            spread = emit(View((*pixels, 1) if weights[0].value.size > 1 else (1,) * (len(pixels) + 1)), weights[0])
            z, y = np.where(spread > 0, z, 0), np.where(spread > 0, y, 0)
        terms, term_weights = self._terms(z, y, spread)
        return mean_of(terms, slot, [] if term_weights is None else [term_weights])

    def _terms(self, z: Any, y: Any, weights: Any) -> tuple[Symbolic, Symbolic | None]:
        """The terms of the mean, and their weights. All arguments have the same axes, and y has probabilities."""
        raise NotImplementedError


@dataclass(frozen=True)
class Focal(_OnTensors):
    """The cross-entropy times (1 − p)^gamma, where p is the probability of the right class, so easy cases count less.

    It takes logits of (…, classes) and the targets of `CrossEntropy`, or one logit and targets from 0 to 1.
    Labels equal to `ignore_index` count for nothing.
    """

    gamma: float = 2.0
    ignore_index: int = field(default=IGNORED, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(gamma=real_number(self.gamma, "gamma", 0))

    def _terms(self, z: Any, y: Any, weights: Any) -> tuple[Symbolic, Symbolic | None]:
        if z.shape[-1] == 1:
            z, y = np.concatenate([np.zeros_like(z), z], -1), np.concatenate([1 - y, y], -1)
        log_p = np.where(y > 0, emit(ToLogProbabilities(), z), 0)  # another class's may be −∞
        doubt = np.maximum(-np.expm1(log_p), 1e-30)  # at 0, a small power would have no slope
        return (-y * doubt**self.gamma * log_p).sum(-1), weights


@dataclass(frozen=True)
class Dice(_OnTensors):
    """One minus the mean over samples and classes of (2·Σ p·y + 1) / (Σ p + Σ y + 1), with sums over a sample's pixels.

    It takes logits of (…, classes) and the targets of `CrossEntropy`, or one logit and targets from 0 to 1.
    Pixels whose label is `ignore_index` are left out of the sums.
    """

    ignore_index: int = field(default=IGNORED, kw_only=True)

    def _terms(self, z: Any, y: Any, weights: Any) -> tuple[Symbolic, Symbolic | None]:
        """A sample weighs as much as its heaviest pixel, and its pixels count in proportion to that."""
        p = Sigmoid().on(z) if z.shape[-1] == 1 else emit(ToProbabilities(), z)
        pixels, shares, heaviest = tuple(range(1, z.ndim - 1)), 1, None
        if weights is not None:
            heaviest = weights.max(pixels, keepdims=True)
            shares = weights / np.where(heaviest > 0, heaviest, 1)
        overlap, total = (shares * p * y).sum(pixels), (shares * (p + y)).sum(pixels)
        return 1 - ((2 * overlap + 1) / (total + 1)).mean(-1), heaviest
