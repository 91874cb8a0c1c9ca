"""The built-in losses. Each is a weighted mean over the batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from fastbp.data.rows import Rows
from fastbp.graph.values import Shape
from fastbp.kernels import losses
from fastbp.lowering.thresholds import LINE
from fastbp.runtime.plan import Block, Plan
from fastbp.support.checks import MAX_SIZE, per_channel, real_number, real_numbers, whole_number
from fastbp.training.kernel_loss import KernelLoss, Operands

INT64 = np.dtype(np.int64).str
IGNORED = -100


def _is_probability(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y <= 1)


class LabelLoss(KernelLoss):
    """On logits with the classes last. Targets are whole labels or probabilities, or for one logit, from 0 to 1."""

    ignore_index: int

    takes_logits = True

    def __post_init__(self) -> None:
        self._settle(ignore_index=whole_number(self.ignore_index, "ignore_index", -MAX_SIZE))

    def target_shape(self, y: Rows, shape: Shape) -> Shape:
        classes = shape[-1]
        if classes == 1:
            self._expect(y.expect_samples_of(shape), _is_probability, "a target from 0 to 1")
            return shape
        if y.shape[1:] == shape:
            y.expect(_is_probability, "probabilities from 0 to 1")
            return shape
        if not y.has_samples_of(shape[:-1]):
            count = len(y)
            raise ValueError(
                f"expected {y.name} to be labels {count, *shape[:-1]} or probabilities {count, *shape}, got {y.shape}"
            )
        # As unsigned numbers, negative labels are huge, so the usual case takes one pass.
        if y.in_place_type != INT64 or 0 <= self.ignore_index < classes or y.values.view(np.uint64).max() >= classes:
            expected = f"a whole label from 0 to {classes - 1}"
            self._expect(y, lambda v: (v >= 0) & (v < classes) & (v == np.floor(v)), expected)
        return *shape[:-1], 1

    def _expect(self, y: Rows, is_valid: Callable[[np.ndarray], np.ndarray], what: str) -> None:
        """Notes whether any label is ignored."""

        def is_valid_or_ignored(labels: np.ndarray) -> np.ndarray:
            if (is_ignored := labels == self.ignore_index).any():
                y.ignored = self.ignore_index
            return is_valid(labels) | is_ignored

        y.expect(is_valid_or_ignored, what)


@dataclass(frozen=True)
class CrossEntropy(LabelLoss):
    """−log softmax(z)[label], on logits of (…, classes). Targets are labels of (…), or probabilities of (…, classes).

    `weight` has one number for each class. `label_smoothing` spreads that share of each target over all classes.
    Labels equal to `ignore_index` count for nothing, in the metrics too.
    """

    weight: Sequence[float] | float | None = None
    label_smoothing: float = 0.0
    ignore_index: int = field(default=IGNORED, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(weight=None if self.weight is None else real_numbers(self.weight, "weight", least=0))
        self._settle(label_smoothing=real_number(self.label_smoothing, "label_smoothing", 0, 1))

    def target_shape(self, y: Rows, shape: Shape) -> Shape:
        if shape[-1] == 1:
            raise ValueError(
                "CrossEntropy needs an output for each class, got 1: for yes or no, use BinaryCrossEntropy"
            )
        return super().target_shape(y, shape)

    def _ceiling(self, dtype: np.dtype) -> float:
        return math.inf

    def add_calls(self, plan: Plan, operands: Operands) -> tuple[Block, losses.Weighting]:
        classes, is_label = operands.z.channels, operands.y.channels == 1
        weights = per_channel(1 if self.weight is None else self.weight, "weight", classes)
        block, rows, weighting = operands.rows(plan, classes, 1, weights, by_label=is_label and self.weight is not None)
        settings = is_label, self.label_smoothing, self._ceiling(plan.dtype)
        block.call(losses.cross_entropy, rows, block.of(operands.y), *settings, weighting)
        return block, weighting


class ElementwiseLoss(KernelLoss):
    averages_outputs: ClassVar[bool] = True  # or else sums them

    def add_criterion(
        self,
        plan: Plan,
        operands: Operands,
        criterion: losses.Criterion,
        setting: Any = 0,
        weight: Any = 1,
        smoothing: float = 0.0,
    ) -> tuple[Block, losses.Weighting]:
        rows_a_sample = operands.weights.size if operands.weights else 1  # a row has one weight
        size = operands.z.size // rows_a_sample
        joined = 1 if operands.weights else math.ceil(8 * LINE / size)
        settings, weights = (
            np.resize(per_channel(value, name, operands.z.channels), joined * size).astype(plan.dtype)
            for name, value in (("pos_weight", setting), ("weight", weight))
        )
        block, rows, weighting = operands.rows(plan, size, size if self.averages_outputs else 1, weights)
        block.call(
            losses.elementwise_loss, rows, joined, block.of(operands.y), criterion, settings, smoothing, weighting
        )
        return block, weighting


@dataclass(frozen=True)
class BinaryCrossEntropy(ElementwiseLoss):
    """−pos_weight·y·log σ(z) − (1 − y)·log(1 − σ(z)), on logits. The weights are one number, or one an output.

    Targets are from 0 to 1, in the logits' shape. `label_smoothing` moves them that share of the way to ½.
    """

    weight: Sequence[float] | float = 1.0
    pos_weight: Sequence[float] | float = 1.0
    label_smoothing: float = 0.0

    takes_logits = True

    def __post_init__(self) -> None:
        for name in ("weight", "pos_weight"):
            given = getattr(self, name)
            self._settle(**{name: 1.0 if given is None else real_numbers(given, name, least=0)})
        self._settle(label_smoothing=real_number(self.label_smoothing, "label_smoothing", 0, 1))

    def target_shape(self, y: Rows, shape: Shape) -> Shape:
        y.expect_samples_of(shape).expect(_is_probability, "a target from 0 to 1")
        return shape

    def has_separate_classes(self, outputs: int) -> bool:
        return True

    def add_calls(self, plan: Plan, operands: Operands) -> tuple[Block, losses.Weighting]:
        return self.add_criterion(plan, operands, losses.LOGISTIC, self.pos_weight, self.weight, self.label_smoothing)


@dataclass(frozen=True)
class MSE(ElementwiseLoss):
    """(z − y)²

    The loss is the mean over all outputs z. The targets y have their shape, but may leave out a last axis of 1.
    """

    def add_calls(self, plan: Plan, operands: Operands) -> tuple[Block, losses.Weighting]:
        return self.add_criterion(plan, operands, losses.SQUARED)


@dataclass(frozen=True)
class MAE(ElementwiseLoss):
    """|z − y|

    The loss is the mean over all outputs z. The targets y have their shape, but may leave out a last axis of 1.
    """

    def add_calls(self, plan: Plan, operands: Operands) -> tuple[Block, losses.Weighting]:
        return self.add_criterion(plan, operands, losses.ABSOLUTE)


@dataclass(frozen=True)
class Huber(ElementwiseLoss):
    """(z − y)² / 2 within `delta` of the target, and linear beyond.

    The loss is the mean over all outputs z. The targets y have their shape, but may leave out a last axis of 1.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        self._settle(delta=real_number(self.delta, "delta", 0, strict="least"))

    def add_calls(self, plan: Plan, operands: Operands) -> tuple[Block, losses.Weighting]:
        return self.add_criterion(plan, operands, losses.HUBER, self.delta)
