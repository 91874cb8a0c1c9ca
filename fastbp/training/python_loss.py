"""A user's function as a loss: the plan pauses, calls it, and carries on with its gradient."""

from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.numeric import as_numbers
from fastbp.graph.ops.outside import CallPython
from fastbp.graph.symbolic import Symbolic, emit_all
from fastbp.lowering.job import Job
from fastbp.runtime.segment import Stopped
from fastbp.support.components import name_of
from fastbp.training.base_loss import BAD_LOSS, BaseLoss, Seeds, Slot

LossFunction = Callable[[Any, Any], tuple[Any, Any]]


class RunContext(NamedTuple):
    """For each user's loss, by its slot, the targets of a run's rows. And room for each step's losses and rate."""

    targets: dict[int, list[np.ndarray]]
    losses: MutableSequence[float]
    rates: MutableSequence[float]


class _CallLoss(CallPython):
    has_effect = True


@dataclass(frozen=True, eq=False)
class PythonLoss(BaseLoss):
    function: LossFunction

    saved_by_name = True
    takes_several = True

    def add_to(self, job: Job, outputs: Sequence[Symbolic], slot: Slot, is_training: bool) -> Seeds:
        name = name_of(self.function)
        if slot.form.weight_count:
            raise ValueError(f"the loss {name} takes no sample_weight: put the weights in y, and apply them there")
        op = _CallLoss(name, partial(self._run, slot), [output.value for output in outputs])
        return list(zip(outputs, emit_all(op, *outputs), strict=True))

    def _run(self, slot: Slot, context: RunContext, step: int, *arrays: np.ndarray) -> None:
        name, structure, batch = name_of(self.function), slot.layout.structure, len(arrays[0])
        outputs, deltas = arrays[: structure.size], arrays[structure.size :]
        targets = [y[step * batch : (step + 1) * batch].copy() for y in context.targets[slot.number]]
        y = slot.form.layout.structure.join(targets) if targets else None
        result = self.function(structure.join([output.copy() for output in outputs]), y)
        if not isinstance(result, tuple | list) or len(result) != 2 or as_numbers(result[0], name).size != 1:
            raise ValueError(
                f"expected the loss {name} to return (value, grad_output), got {result!r:.60}. "
                "For a function that gives one term a sample, write fb.Loss(function)"
            )
        for delta, given in zip(deltas, structure.split(result[1], f"the gradient from {name}"), strict=True):
            if np.shape(given) != delta.shape:
                raise ValueError(f"expected the loss {name} to give a gradient of {delta.shape}, got {np.shape(given)}")
            delta[...] = as_numbers(given, name)
        place = 2 * (step * slot.among + slot.number)
        context.losses[place] = as_numbers(result[0], name).item()
        context.losses[place + 1] = batch
        if not np.isfinite(context.losses[place]):
            raise Stopped(BAD_LOSS, step)
