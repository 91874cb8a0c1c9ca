"""Plans that work on PyTorch's own tensors, given by their addresses with each run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastbp.data import write_batch
from fastbp.model import Model
from fastbp.passes.elementwise import NOTHING
from fastbp.passes.transposing import filters_first, filters_last, transpose_samples
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.tracing import Tracer


class Form(NamedTuple):
    """What sets one call of a model apart from another."""

    batch: int
    parts: int
    moves_input: bool  # it lies in memory with the channels first
    moves_output: bool
    training: bool
    wanted: tuple[bool, ...]  # which tensors need a gradient; empty without a backward pass


class _Borrower(Tracer):
    """Uses each array where it lies. Only filters are copied, for their axes are in another order."""

    def __init__(self, plan: Plan, model: Model, training: bool, trainable: set[str]) -> None:
        super().__init__(plan, model, training)
        self.trainable = trainable
        shapes = {name: slot.shape for name, slot in model.slots.items() if len(slot.shape) > 2}
        self._filters = {name: filters_last(plan, plan.external(name), shape) for name, shape in shapes.items()}
        self._gradients = {name: plan.buffer(math.prod(shapes[name])) for name in shapes if name in trainable}

    def weight(self, name: str) -> Reference:
        return self._filters.get(name) or self.plan.external(name)

    def gradient(self, name: str) -> Reference:
        return self._gradients.get(name) or self.plan.external(f"∂{name}")

    def random_state(self) -> Reference:
        return self.plan.external("random state", np.int64)

    def deliver_gradients(self) -> None:
        for name, gradient in self._gradients.items():
            filters_first(self.plan, gradient, self.model.slots[name].shape, self.plan.external(f"∂{name}"))


def _read(plan: Plan, name: str, shape: tuple[int, ...], is_moved: bool) -> Tensor:
    batch = Tensor(plan.external(name), shape)
    return transpose_samples(plan, batch, batch.channels) if is_moved else batch


def _write(plan: Plan, name: str, batch: Tensor, is_moved: bool) -> None:
    write_batch(plan, name, transpose_samples(plan, batch, batch.pixels) if is_moved else batch)


def trace(model: Model, parameters: Sequence[str], form: Form) -> Plan:
    """Its inputs are the output or its gradient, the random state, x and the parameters, and then their gradients."""
    plan, tensors = Plan(form.batch, model.dtype, form.parts), ["x", *parameters]
    for name in ("y", "random state", *tensors, *(f"∂{name}" for name in tensors)):
        plan.input(name)
    wanted = {name for name, is_wanted in zip(tensors, form.wanted, strict=False) if is_wanted}
    tracer = _Borrower(plan, model, form.training, wanted)
    # Preparing weights apart lets batch norm be folded in, which only a convolution's many positions repay at once.
    if not form.training and len(model.input_shape) > 1:
        plan.keep_weights()
    output, backward = tracer.chain(model.nodes, _read(plan, "x", model.input_shape, form.moves_input))
    _write(plan, "y", output, form.moves_output)
    plan.barrier()
    tracer.commit()
    if wanted:
        plan.section("backward")
        dx = backward(_read(plan, "y", model.output_shape, form.moves_output), NOTHING if "x" in wanted else None)
        if "x" in wanted:
            _write(plan, "∂x", dx, form.moves_input)
        tracer.deliver_gradients()
    return plan
