"""The pass that finds the gradients' norm, and stops a step before any update if it is not finite."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastbp.kernels import updates
from fastbp.model import Model
from fastbp.passes.reductions import LINE
from fastbp.runtime.plan import PART, Block, Label, Plan
from fastbp.runtime.segment import Stopped
from fastbp.runtime.symbols import Reference
from fastbp.simd.bridge import Index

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


def sum_squares(
    plan: Plan, model: Model, names: Sequence[str], add_call: Callable[[Block, Index, Reference], None]
) -> SquaredNorm:
    """Shares these parameters out. `add_call(block, first, total)` sums the squares from `first` in the flat buffer."""
    places = stretches(model, dict.fromkeys(names, 0))
    plan.barrier()
    squares, count = plan.buffer(len(places) * plan.parts * updates.NORM_STRIDE, np.float64), 0
    for place, _ in places:
        block = plan.after(len(place), LINE)
        add_call(block, block.first + place.start, squares + (PART + count) * updates.NORM_STRIDE)
        count += block.parts
    return SquaredNorm(squares, count)


def guard_gradients(plan: Plan, model: Model, names: Sequence[str], gradients: Reference) -> SquaredNorm:
    def add_call(block: Block, first: Index, total: Reference) -> None:
        fault = plan.fault(BAD_GRADIENT)
        block.call(updates.squared_norm, gradients + first, block.count, total, fault, moved=block.loop.items)

    plan.label = Label("optimizer", "check")
    return sum_squares(plan, model, names, add_call)


def explain(stop: Stopped, model: Model, gradients: np.ndarray) -> str:
    """Where a fault arose. Backward meets the last layers first, so the last bad gradient is the cause."""
    if str(stop) == BAD_GRADIENT:
        for name in reversed(model.trainable):
            if not np.isfinite(model.slots[name].view(gradients)).all():
                return f"the gradient of {name} is not finite"
    return str(stop)
