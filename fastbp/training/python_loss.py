"""A user's function as a loss: the plan pauses, calls it, and carries on with its gradient."""

from collections.abc import Callable, MutableSequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastbp.data import Rows, as_numbers
from fastbp.layers.base import Shape
from fastbp.parts import name_of
from fastbp.runtime.plan import Plan
from fastbp.runtime.segment import Stopped
from fastbp.runtime.symbols import Tensor
from fastbp.training.loss import BAD_LOSS, Loss, TargetForm

LossFunction = Callable[[np.ndarray, np.ndarray], tuple[Any, Any]]


class RunContext(NamedTuple):
    """The targets of a run's rows, as the user gave them, and room for each step's loss and weight."""

    y: np.ndarray
    losses: MutableSequence[float]


@dataclass(frozen=True, eq=False)
class PythonLoss(Loss):
    function: LossFunction

    saved_by_name = True

    def check_targets(self, y: Rows, shape: Shape) -> Shape:
        return y.shape[1:]

    def trace(self, plan: Plan, z: Tensor, form: TargetForm) -> Tensor:
        name, gradient = name_of(self.function), plan.tensor(z.shape)
        if form.weight_count:
            raise ValueError(f"the loss {name} takes no sample_weight: put the weights in y, and apply them there")

        def run(context: RunContext, step: int, output: np.ndarray, delta: np.ndarray) -> None:
            result = self.function(output.copy(), context.y[step * plan.batch : (step + 1) * plan.batch].copy())
            if not isinstance(result, tuple | list) or len(result) != 2 or np.size(result[0]) != 1:
                raise ValueError(f"expected the loss {name} to return (value, grad_output), got {result!r}")
            if np.shape(result[1]) != delta.shape:
                raise ValueError(
                    f"expected the loss {name} to give a gradient of {delta.shape}, got {np.shape(result[1])}"
                )
            value, delta[...] = as_numbers(result[0], name).item(), as_numbers(result[1], name)
            context.losses[2 * step], context.losses[2 * step + 1] = value, plan.batch
            if not np.isfinite(value):
                raise Stopped(BAD_LOSS, step)

        plan.python(run, z, gradient)
        return gradient
