"""The pass that finds the gradients' norm, and stops a step before any update if it is not finite."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fastbp.kernels import tables, updates
from fastbp.lowering.tables import over_rows
from fastbp.lowering.thresholds import LINE
from fastbp.network.arrays import LARGE, Arrays
from fastbp.runtime.loops import Label
from fastbp.runtime.plan import PART, Block, Plan
from fastbp.runtime.segment import Stopped
from fastbp.runtime.symbols import Reference

BAD_GRADIENT = "the gradients' norm is not finite"

Marks = Mapping[str, Reference]  # of the tables whose other rows have no gradient


class SquaredNorm(NamedTuple):
    """The sum of these numbers, which lie `updates.NORM_STRIDE` apart."""

    terms: Reference
    term_count: int


class Span(NamedTuple):
    """Parameters that lie side by side in the flat buffer."""

    first_name: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, flat: Reference, block: Block) -> Reference:
        return flat.within(self.start, self.stop) + block.first


def spans(arrays: Arrays, kinds: Mapping[str, Hashable]) -> list[Span]:
    """These parameters, with small neighbours of one kind joined.

    A large one is shared out by itself, so that each part updates the rows whose gradient it has in its cache.
    """
    joined: list[Span] = []
    for name, kind in kinds.items():
        own = Span(name, arrays.slots[name].start, arrays.slots[name].stop)
        last = joined[-1] if joined else None
        if last and (last.stop, kinds[last.first_name]) == (own.start, kind) and max(last.size, own.size) < LARGE:
            own = joined.pop()._replace(stop=own.stop)
        joined.append(own)
    return joined


def block_over(plan: Plan, arrays: Arrays, span: Span, gradients: Reference) -> Block:
    """If it can, within the loop that makes this gradient, so that each stretch is still in the cache."""
    slot = arrays.slots[span.first_name]
    if span.size >= LARGE and slot.stop == span.stop:
        block = plan.where_written(arrays.pointer(gradients, span.first_name), math.prod(slot.shape), LINE)
        if block:
            return block
    return plan.split(span.size, LINE)


class Squares:
    """Room for sums of squares: one for each part of up to so many loops."""

    def __init__(self, plan: Plan, loops: int) -> None:
        self.norm = SquaredNorm(plan.buffer(loops * plan.parts * updates.NORM_STRIDE, np.float64), 0)

    def own(self, block: Block) -> Reference:
        """For one more loop."""
        terms, count = self.norm
        self.norm = SquaredNorm(terms, count + block.parts)
        return terms + (PART + count) * updates.NORM_STRIDE


def guard_gradients(
    plan: Plan, arrays: Arrays, names: Sequence[str], gradients: Reference, marks: Marks
) -> SquaredNorm:
    plan.label = Label("optimizer", "check")
    pieces = spans(arrays, dict.fromkeys(names, 0))
    squares = Squares(plan, len(pieces))
    for span in pieces:
        name, fault = span.first_name, plan.fault(BAD_GRADIENT)
        if name in marks:
            block, rows = over_rows(plan, arrays.slots[name].shape, marks[name])
            table = arrays.pointer(gradients, name)
            block.call(tables.squared_norm_of_rows, table, rows, squares.own(block), fault, moved=1)
        else:
            block = block_over(plan, arrays, span, gradients)
            arguments = span.of(gradients, block), block.count, squares.own(block), block.resumed, fault
            block.call(updates.squared_norm, *arguments, moved=span.size)
    return squares.norm


def explain(stop: Stopped, arrays: Arrays, gradients: np.ndarray, names: Sequence[str]) -> str:
    """Where a fault arose. Backward meets the last layers first, so the last bad gradient is the cause."""
    if str(stop) == BAD_GRADIENT:
        for name in reversed(names):
            if not np.isfinite(arrays.slots[name].view(gradients)).all():
                return f"the gradient of {name} is not finite"
    return str(stop)
