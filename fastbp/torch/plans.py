"""Plans that work on PyTorch's own tensors, which are given by their addresses with each run.

Their inputs are "x", "y", "random state", each parameter by its name, and the gradients by those names after a "∂".
"""

import math
from collections.abc import Collection

import numpy as np

from fastbp.data import write_batch
from fastbp.engine import parts_for
from fastbp.layers.base import Shape
from fastbp.layers.dropout import Dropout
from fastbp.layers.normalisation import BatchNorm
from fastbp.model import Model, walk
from fastbp.passes.elementwise import NOTHING
from fastbp.passes.transposing import filters_first, filters_last, transpose_samples
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.tracing import Tracer


class _Borrower(Tracer):
    """Uses each array where it lies. Only filters are copied, for their axes are in another order."""

    def __init__(self, plan: Plan, model: Model, wanted: Collection[str]) -> None:
        # The graph holds these two layers only while the module is in training mode.
        trains = bool(wanted) or any(type(node.layer) in (BatchNorm, Dropout) for node in walk(model.nodes))
        super().__init__(plan, model, trains)
        self.trainable = set(wanted)
        shapes = {name: slot.shape for name, slot in model.slots.items() if len(slot.shape) > 2}
        self._filters = {name: filters_last(plan, plan.external(name), shape) for name, shape in shapes.items()}
        self._gradients = {name: plan.buffer(math.prod(shapes[name])) for name in shapes if name in wanted}

    def weight(self, name: str) -> Reference:
        return self._filters.get(name) or self.plan.external(name)

    def gradient(self, name: str) -> Reference:
        return self._gradients.get(name) or self.plan.external(f"∂{name}")

    def random_state(self) -> Reference:
        return self.plan.external("random state", np.int64)

    def deliver_gradients(self) -> None:
        for name, gradient in self._gradients.items():
            filters_first(self.plan, gradient, self.model.slots[name].shape, self.plan.external(f"∂{name}"))


def _read(plan: Plan, name: str, shape: Shape, is_moved: bool) -> Tensor:
    batch = Tensor(plan.external(name), shape)
    return transpose_samples(plan, batch, batch.channels) if is_moved else batch


def _write(plan: Plan, name: str, batch: Tensor, is_moved: bool) -> None:
    write_batch(plan, name, transpose_samples(plan, batch, batch.pixels) if is_moved else batch)


def trace(model: Model, batch: int, moves_x: bool, moves_y: bool, wanted: Collection[str]) -> Plan:
    """Forward and, if any inputs' gradients are `wanted`, a section "backward".

    A tensor that it `moves` lies in memory with the channels first, and so does its gradient.
    """
    plan = Plan(batch, model.dtype, parts_for(model.work(batch)))
    tracer = _Borrower(plan, model, wanted)
    # Preparing weights apart lets batch norm be folded in, which only a convolution's many positions repay at once.
    if not tracer.training and len(model.input_shape) > 1:
        plan.keep_weights()
    output, backward = tracer.chain(model.nodes, _read(plan, "x", model.input_shape, moves_x))
    _write(plan, "y", output, moves_y)
    plan.barrier()
    tracer.commit()
    if wanted:
        plan.section("backward")
        dx = backward(_read(plan, "∂y", model.output_shape, moves_y), NOTHING if "x" in wanted else None)
        if "x" in wanted:
            _write(plan, "∂x", dx, moves_x)
        tracer.deliver_gradients()
    return plan
