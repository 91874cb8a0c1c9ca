"""What a loss is: how its targets are checked, how it joins a plan, and how it runs by itself."""

import math
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastbp.data import Rows, Stretch, read_batch, write_batch
from fastbp.engine import parts_for
from fastbp.kernels import losses
from fastbp.layers.base import Shape
from fastbp.model import Model
from fastbp.parts import Part
from fastbp.passes.reductions import Shares
from fastbp.runtime.plan import STEP, Block, Label, Plan
from fastbp.runtime.program import Program
from fastbp.runtime.segment import Stopped
from fastbp.runtime.symbols import Reference, Tensor, address, null, reference
from fastbp.runtime.workspace import this_thread

BAD_LOSS = "the loss is not finite"


class TargetForm(NamedTuple):
    """What a plan must know of the targets. Weights have one entry a sample, one a pixel, or are absent."""

    target_shape: Shape
    target_type: str | None
    weight_count: int
    weight_type: str | None


class Targets(NamedTuple):
    y: Rows
    weights: Rows | None
    form: TargetForm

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
        program = _program(self, len(rows), shape, dtype, rows.in_place_type, targets.form, parts)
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
            return Targets(rows, None, TargetForm(target_shape, rows.in_place_type, 0, None))
        weights.expect_samples_of(() if weights.has_samples_of(()) else shape[:-1] or (1,))
        weights.expect(lambda w: (w >= 0) & (w < np.inf), "a finite weight of at least 0")
        form = TargetForm(target_shape, rows.in_place_type, math.prod(weights.shape[1:]), weights.in_place_type)
        return Targets(rows, weights, form)

    def check_targets(self, y: Rows, shape: Shape) -> Shape:
        """Returns the shape of one sample's targets."""
        y.expect_samples_of(shape)
        return shape

    def hits(self, output: np.ndarray, y: np.ndarray) -> np.ndarray:
        """For accuracy: which predictions are right."""
        predicted = output.argmax(axis=-1)
        return predicted == (y.reshape(predicted.shape) if y.size == predicted.size else y.argmax(axis=-1))

    def trace(self, plan: Plan, z: Tensor, form: TargetForm) -> Tensor:
        """Adds the calls that write (loss, total weight) of each step to the input "losses". Returns the gradient."""
        plan.label = Label("loss", "forward")
        y = read_batch(plan, "y", form.target_shape, form.target_type)
        weights = None
        if form.weight_count:
            weights = read_batch(plan, "weights", (form.weight_count,), form.weight_type)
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
    loss: Loss, batch: int, shape: Shape, dtype: np.dtype, source: str | None, form: TargetForm, parts: int
) -> Program:
    plan = Plan(batch, dtype, parts)
    write_batch(plan, "gradient", loss.trace(plan, read_batch(plan, "z", shape, source, borrow=True), form))
    return Program(plan)
