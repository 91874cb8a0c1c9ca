"""Plans that work on PyTorch's own tensors, which are given by their addresses with each run.

Their inputs are "x", "y", "random state", each parameter by its name, and the gradients by those names after a "∂".
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from fastbp.graph.modes import Mode
from fastbp.graph.ops.norms import NormaliseBatch
from fastbp.graph.symbolic import channels_first, channels_last
from fastbp.graph.values import Shape
from fastbp.lowering.job import Job
from fastbp.model.model import Model
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Program
from fastbp.runtime.sizing import Sizing
from fastbp.runtime.symbols import Affine, Reference


def pytorchs_shape(weight: Shape) -> Shape:
    """(…, in, out) → (out, in, …)"""
    return (weight[-1], weight[-2], *weight[:-2]) if len(weight) > 1 else weight


def _as_weight(parameter: Any) -> Any:
    return np.moveaxis(parameter, (0, 1), (-1, -2)) if parameter.ndim > 1 else parameter


def program(
    model: Model, sizing: Sizing, dtype: np.dtype, moves_x: bool, moves_y: bool, wanted: Collection[str], precision: str
) -> Program:
    """Forward and, if any inputs' gradients are `wanted`, a section "backward".

    A tensor that it `moves` lies in memory with the channels first, and so does its gradient.
    """
    (*positions, channels), ops = model.input_shapes[0], [node.op for node in model.graph.nodes]
    trains = wanted or any(isinstance(op, NormaliseBatch) and op.uses_batch for op in ops)
    # Preparing weights apart lets batch norm be folded in, which only a convolution's many positions repay at once.
    plan = Plan(sizing, dtype, precision, folds_constants=bool(positions) and not trains)
    with Job(plan, plan.external("random state", np.int64).within(0, 2)) as job:
        given = {name: job.given(plan.external(name), pytorchs_shape(w.shape)) for name, w in model.weights.items()}
        weights = {name: _as_weight(parameter) for name, parameter in given.items()}
        x = given["x"] = job.given(
            plan.external("x"), (channels, *positions) if moves_x else (*positions, channels), True
        )
        # The graph holds dropout only while the module is in training mode.
        (y,), statistics = job.forward(model.graph, [channels_last(x) if moves_x else x], weights, Mode(True))
        y = channels_first(y) if moves_y else y
        job.deliver(y, "y")
        job.commit((values, plan.external(name).within(0, values.value.size)) for name, values in statistics.items())
        if wanted:
            job.section("backward")
            delta = job.given(plan.external("∂y"), y.value.shape, is_batch=True)
            for name, gradient in job.gradients([(y, delta)], {name: given[name] for name in wanted}).items():
                job.deliver(gradient, f"∂{name}")
    return Program(job.lower())


def pointers_used(program: Program, section: str) -> set[str]:
    """The names of the inputs that a section's calls are given."""
    words = [word for _, call in program.calls(section) for word in call.words if isinstance(word, Reference)]
    used = {term for word in words if isinstance(word.base, Affine) for term in word.base.terms}
    return {name for name, term in program.plan.inputs.items() if term in used}
