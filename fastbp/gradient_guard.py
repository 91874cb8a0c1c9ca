"""The pass that finds the gradients' norm, and stops a step before any update if it is not finite."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastbp.kernels import updates
from fastbp.model import Model
from fastbp.passes.reductions import LINE
from fastbp.runtime.plan import PART, Label, Plan
from fastbp.runtime.program import Stopped
from fastbp.runtime.symbols import Reference

BAD_GRADIENT = "the gradients' norm is not finite"
LARGE = 2**14


class SquaredNorm(NamedTuple):
    """The sum of these numbers, which lie `updates.NORM_STRIDE` apart."""

    terms: Reference
    term_count: int


def stretches(model: Model, kinds: Mapping[str, int]) -> list[tuple[range, int]]:
    """The places of these parameters in the flat buffer, with small neighbours of one kind joined.

    A large one is shared out by itself, so that each part updates the rows whose gradient it has in its cache.
    """
    joined: list[tuple[range, int]] = []
    for name, kind in kinds.items():
        place = range(model.slots[name].start, model.slots[name].stop)
        last, last_kind = joined[-1] if joined else (range(0), None)
        if (last.stop, last_kind) == (place.start, kind) and max(len(last), len(place)) < LARGE:
            place = range(joined.pop()[0].start, place.stop)
        joined.append((place, kind))
    return joined


def guard_gradients(plan: Plan, model: Model, names: Sequence[str], gradients: Reference) -> SquaredNorm:
    places = stretches(model, dict.fromkeys(names, 0))
    plan.label = Label("optimizer", "check")
    plan.barrier()
    squares, count = plan.buffer(len(places) * plan.parts * updates.NORM_STRIDE, np.float64), 0
    for place, _ in places:
        block = plan.after(len(place), LINE)
        own, total = gradients + place.start + block.first, squares + (PART + count) * updates.NORM_STRIDE
        block.call(updates.squared_norm, own, block.count, total, plan.fault(BAD_GRADIENT), moved=len(place))
        count += block.parts
    return SquaredNorm(squares, count)


def explain(stop: Stopped, model: Model, gradients: np.ndarray) -> str:
    """Where a fault arose. Backward meets the last layers first, so the last bad gradient is the cause."""
    if str(stop) == BAD_GRADIENT:
        for name in reversed(model.trainable):
            if not np.isfinite(model.slots[name].view(gradients)).all():
                return f"the gradient of {name} is not finite"
    return str(stop)
