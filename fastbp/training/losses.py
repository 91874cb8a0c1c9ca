"""Losses. Each is a weighted mean over the batch, and any function `(output, y) -> (value, gradient)` is one too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbp.checks import per_channel, real_number, real_numbers
from fastbp.data import Rows, Stretch, read_batch, write_batch
from fastbp.engine import parts_for
from fastbp.kernels import losses
from fastbp.layers.base import Shape
from fastbp.model import Model
from fastbp.parts import Part
from fastbp.passes.reductions import LINE, Shares
from fastbp.runtime.plan import STEP, Block, Label, Plan
from fastbp.runtime.program import Program, Stopped, this_thread
from fastbp.runtime.symbols import Reference, Tensor, address, null, reference

BAD_LOSS = "the loss is not finite"
INT64 = np.dtype(np.int64).str


class Layout(NamedTuple):
    """What a plan must know of the targets. Weights have one entry a sample, one a pixel, or are absent."""

    target_shape: Shape
    target_type: str | None
    weight_count: int
    weight_type: str | None


class Targets(NamedTuple):
    y: Rows
    weights: Rows | None
    layout: Layout

    def supply(self, inputs: dict[str, int], stretch: Stretch, dtype: np.dtype) -> tuple[Any, Any]:
        weights = self.weights is not None and self.weights.supply(inputs, "weights", stretch, dtype)
        return self.y.supply(inputs, "y", stretch, dtype), weights


class Loss(Part):
    takes_logits: ClassVar[bool] = False

    def __call__(
        self, output: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> tuple[float, np.ndarray]:
        """The mean loss, and its gradient with respect to the output."""
        rows = Rows(output, "output")
        if not math.prod(rows.shape):
            raise ValueError(f"output has no entries: its shape is {rows.shape}")
        shape, dtype = rows.shape[1:] or (1,), np.dtype(np.float32 if getattr(output, "dtype", None) == "f4" else float)
        targets, parts = self.targets(y, sample_weight, len(rows), shape), parts_for(16 * math.prod(rows.shape))
        program = _program(self, len(rows), shape, dtype, rows.in_place_type, targets.layout, parts)
        result, gradient, stretch = np.empty(2), np.empty(rows.shape, dtype), Stretch(0, len(rows))
        inputs = {"losses": address(result), "gradient": address(gradient)}
        _alive = rows.supply(inputs, "z", stretch, dtype), targets.supply(inputs, stretch, dtype)
        try:
            program.run(this_thread.workspace, inputs)
        except Stopped as stop:
            raise FloatingPointError(str(stop)) from None
        return float(result[0]), gradient

    def targets(self, y: ArrayLike, sample_weight: ArrayLike | None, count: int, shape: Shape) -> Targets:
        """Checks the targets of `count` outputs of this shape."""
        rows, weights = Rows(y, "y"), None if sample_weight is None else Rows(sample_weight, "sample_weight")
        for given in (rows, weights):
            if given is not None and len(given) != count:
                raise ValueError(f"expected {given.name} to have {count} rows, one for each sample, got {len(given)}")
        target_shape = self.check_targets(rows, shape)
        if weights is None:
            return Targets(rows, None, Layout(target_shape, rows.in_place_type, 0, None))
        weights.expect_samples_of(() if weights.has_samples_of(()) else shape[:-1] or (1,))
        weights.expect(lambda w: (w >= 0) & (w < np.inf), "a finite weight of at least 0")
        layout = Layout(target_shape, rows.in_place_type, math.prod(weights.shape[1:]), weights.in_place_type)
        return Targets(rows, weights, layout)

    def check_targets(self, y: Rows, shape: Shape) -> Shape:
        """Returns the shape of one sample's targets."""
        y.expect_samples_of(shape)
        return shape

    def hits(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        """For accuracy: which predictions are right."""
        predicted = output.argmax(axis=-1)
        return predicted == (y.reshape(predicted.shape) if y.size == predicted.size else y.argmax(axis=-1))

    def trace(self, plan: Plan, z: Tensor, layout: Layout) -> Tensor:
        """Adds the calls that write (loss, total weight) of each step to the input "losses". Returns the gradient."""
        plan.label = Label("loss", "forward")
        y = read_batch(plan, "y", layout.target_shape, layout.target_type)
        weights = None
        if layout.weight_count:
            weights = read_batch(plan, "weights", (layout.weight_count,), layout.weight_type)
        gradient, totals = plan.tensor(z.shape), Shares(plan, 1, np.float64)
        block, weighting = self._trace(plan, LossSite(z, y, weights, gradient, totals.own))
        result, fault = plan.external("losses", np.float64) + STEP * 2, plan.fault(BAD_LOSS)
        plan.after(1).call(losses.settle_loss, totals.data, totals.stride, block.parts, weighting.total, result, fault)
        return gradient

    def trace_penalty(self, plan: Plan, model: Model) -> None:
        """After backward, adds the calls for any term that depends on the weights themselves."""

    def _trace(self, plan: Plan, site: "LossSite") -> tuple[Block, losses.Weighting]:
        raise NotImplementedError


class LossSite(NamedTuple):
    z: Tensor
    y: Tensor
    weights: Tensor | None
    gradient: Tensor
    total: Reference

    def rows(
        self, plan: Plan, size: int, terms: int, column_weights: np.ndarray, by_label: bool = False
    ) -> tuple[Block, losses.Rows, losses.Weighting]:
        """A loop over rows of `size` outputs, each of which counts as `terms` in the mean."""
        per_sample, dtype = self.z.size // size, plan.dtype
        count, repeat = plan.batch * per_sample, per_sample // (self.weights.size if self.weights else 1)
        row_weights = self.weights.data if self.weights else null(dtype)
        total = reference(np.array([float(count * terms)]))
        weighting = losses.Weighting(row_weights, 0, repeat, column_weights.astype(dtype), total)
        if self.weights or by_label:
            weighting = weighting._replace(total=plan.buffer(1, np.float64))
            labels = self.y.data if by_label else null(dtype)
            plan.split(1).call(losses.total_weight, weighting, labels, size, count, terms)
        block = plan.rows(per_sample, size)
        rows = losses.Rows(block.of(self.z), block.of(self.gradient), block.count, size, self.total, block.resumed)
        return block, rows, weighting._replace(first=block.sample * per_sample + block.first)


@lru_cache(maxsize=32)
def _program(
    loss: Loss, batch: int, shape: Shape, dtype: np.dtype, source: str | None, layout: Layout, parts: int
) -> Program:
    plan = Plan(batch, dtype, parts)
    write_batch(plan, "gradient", loss.trace(plan, read_batch(plan, "z", shape, source, borrow=True), layout))
    return Program(plan)


def _is_probability(y: np.ndarray) -> np.ndarray:
    return (y >= 0) & (y <= 1)


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """−log softmax(z)[label], on logits with the classes last. Targets are integer labels or probabilities."""

    weight: Sequence[float] | float | None = None  # of each class
    label_smoothing: float = 0.0

    takes_logits = True

    def __post_init__(self) -> None:
        self._settle(weight=None if self.weight is None else real_numbers(self.weight, "weight", least=0))
        self._settle(label_smoothing=real_number(self.label_smoothing, "label_smoothing", 0, 1))

    def check_targets(self, y: Rows, shape: Shape) -> Shape:
        classes = shape[-1]
        if classes == 1:
            raise ValueError(
                "CrossEntropy needs an output for each class, got 1: for yes or no, use BinaryCrossEntropy"
            )
        if y.shape[1:] == shape:
            y.expect(_is_probability, "probabilities from 0 to 1")
            return shape
        if not y.has_samples_of(shape[:-1]):
            count = len(y)
            raise ValueError(
                f"expected y to be labels {count, *shape[:-1]} or probabilities {count, *shape}, got {y.shape}"
            )
        # As unsigned numbers, negative labels are huge, so the usual case takes one pass.
        if y.in_place_type != INT64 or y.values.view(np.uint64).max() >= classes:
            y.expect(lambda v: (v >= 0) & (v < classes) & (v == np.floor(v)), f"a whole label from 0 to {classes - 1}")
        return *shape[:-1], 1

    def _ceiling(self, dtype: np.dtype) -> float:
        return math.inf

    def _trace(self, plan: Plan, site: LossSite) -> tuple[Block, losses.Weighting]:
        classes, is_label = site.z.channels, site.y.channels == 1
        weights = per_channel(1 if self.weight is None else self.weight, "weight", classes)
        block, rows, weighting = site.rows(plan, classes, 1, weights, by_label=is_label and self.weight is not None)
        settings = is_label, self.label_smoothing, self._ceiling(plan.dtype)
        block.call(losses.cross_entropy, rows, block.of(site.y), *settings, weighting)
        return block, weighting


class ElementwiseLoss(Loss):
    averages_outputs: ClassVar[bool] = True  # or else sums them

    def _trace_criterion(
        self,
        plan: Plan,
        site: LossSite,
        criterion: losses.Criterion,
        setting: Any = 0,
        weight: Any = 1,
        smoothing: float = 0.0,
    ) -> tuple[Block, losses.Weighting]:
        size = site.z.size // (site.weights.size if site.weights else 1)  # as long as the row's weight stays the same
        joined = 1 if site.weights else math.ceil(8 * LINE / size)
        settings, weights = (
            np.resize(per_channel(value, name, site.z.channels), joined * size).astype(plan.dtype)
            for name, value in (("pos_weight", setting), ("weight", weight))
        )
        block, rows, weighting = site.rows(plan, size, size if self.averages_outputs else 1, weights)
        block.call(losses.elementwise_loss, rows, joined, block.of(site.y), criterion, settings, smoothing, weighting)
        return block, weighting


@dataclass(frozen=True)
class BinaryCrossEntropy(ElementwiseLoss):
    """−pos_weight·y·log σ(z) − (1 − y)·log(1 − σ(z)), on logits. The weights are one number, or one an output."""

    weight: Sequence[float] | float = 1.0
    pos_weight: Sequence[float] | float = 1.0
    label_smoothing: float = 0.0

    takes_logits = True

    def __post_init__(self) -> None:
        for name in ("weight", "pos_weight"):
            given = getattr(self, name)
            self._settle(**{name: 1.0 if given is None else real_numbers(given, name, least=0)})
        self._settle(label_smoothing=real_number(self.label_smoothing, "label_smoothing", 0, 1))

    def check_targets(self, y: Rows, shape: Shape) -> Shape:
        y.expect_samples_of(shape).expect(_is_probability, "a target from 0 to 1")
        return shape

    def hits(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (output > 0) == (y.reshape(output.shape) > 0.5)

    def _trace(self, plan: Plan, site: LossSite) -> tuple[Block, losses.Weighting]:
        return self._trace_criterion(plan, site, losses.LOGISTIC, self.pos_weight, self.weight, self.label_smoothing)


@dataclass(frozen=True)
class MSE(ElementwiseLoss):
    """(z − y)²"""

    def _trace(self, plan: Plan, site: LossSite) -> tuple[Block, losses.Weighting]:
        return self._trace_criterion(plan, site, losses.SQUARED)


@dataclass(frozen=True)
class MAE(ElementwiseLoss):
    """|z − y|"""

    def _trace(self, plan: Plan, site: LossSite) -> tuple[Block, losses.Weighting]:
        return self._trace_criterion(plan, site, losses.ABSOLUTE)


@dataclass(frozen=True)
class Huber(ElementwiseLoss):
    """(z − y)² / 2 within `delta` of the target, and linear beyond."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        self._settle(delta=real_number(self.delta, "delta", 0, strict="least"))

    def _trace(self, plan: Plan, site: LossSite) -> tuple[Block, losses.Weighting]:
        return self._trace_criterion(plan, site, losses.HUBER, self.delta)
