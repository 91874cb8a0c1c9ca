"""What a loss is: how its targets are checked, how it joins a graph, and how it runs by itself."""

import array
import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastbp.data.rows import CountedRows, Rows, Stretch, as_rows, expect_count
from fastbp.data.structure import SINGLE, Structure
from fastbp.graph.symbolic import Symbolic
from fastbp.graph.values import Shape, Value
from fastbp.lowering.job import Job
from fastbp.network.arrays import Arrays
from fastbp.runtime.loops import Label
from fastbp.runtime.plan import STEP, Plan
from fastbp.runtime.program import Program, numbered, point_at
from fastbp.runtime.segment import Stopped
from fastbp.runtime.sizing import Cost, Sizing
from fastbp.runtime.symbols import Reference, address
from fastbp.runtime.threads import get_num_threads
from fastbp.runtime.workspace import this_thread
from fastbp.support.components import Component

BAD_LOSS = "the loss is not finite"
LOSS_WORK = 16  # for each output, in multiply-adds
MOST_SHORTCUTS = 64


class Layout(NamedTuple):
    """The shapes of one sample of some arrays. `declared` has None for the sizes that may change from call to call."""

    structure: Structure
    shapes: tuple[Shape, ...]
    declared: tuple[Shape, ...]
    of_terms: tuple[Any, ...] = ()  # in a sum of losses, the layout in which each takes the targets


NO_ARRAYS = Layout(SINGLE, (), ())


class TargetForm(NamedTuple):
    """What a plan must know of the targets. Weights have one entry a sample, one a pixel, or are absent."""

    layout: Layout
    names: tuple[str, ...]
    source_types: tuple[str | None, ...]
    weight_count: int
    weight_type: str | None


class Targets(NamedTuple):
    arrays: Sequence[Rows]
    weights: Rows | None
    form: TargetForm

    def supply(self, pointers: dict[str, int], slot: int, stretch: Stretch, dtype: np.dtype) -> list[Any]:
        """For the loss in this slot. Returns what must live through the run."""
        alive = [rows.supply(pointers, rows.name, stretch, dtype) for rows in self.arrays]
        return [alive, self.weights is not None and self.weights.supply(pointers, f"weights {slot}", stretch, dtype)]


class Slot(NamedTuple):
    """One of a step's losses. A run's input "losses" gets the mean and the total weight of each, step by step."""

    number: int
    among: int  # so many losses
    layout: Layout  # of its outputs
    form: TargetForm
    room: Reference | None = None  # for the result of a term in a sum of losses

    def result(self, plan: Plan) -> Reference:
        own = plan.external("losses", np.float64).within(2 * self.number, 2 * self.number + 2)
        return self.room or own + STEP * 2 * self.among

    def targets(self, job: Job) -> list[Symbolic]:
        arrays = zip(self.form.names, self.form.layout.shapes, self.form.source_types, strict=True)
        return [job.load(name, Value(shape), source_type) for name, shape, source_type in arrays]

    def weights(self, job: Job) -> list[Symbolic]:
        """One tensor, or none."""
        count = self.form.weight_count
        return [job.load(f"weights {self.number}", Value((count,)), self.form.weight_type)] if count else []


Seeds = list[tuple[Symbolic, Symbolic]]


class _Alone(NamedTuple):
    """A loss as a program of its own."""

    program: Program
    layout: Layout

    def run(self, batch: int, pointers: dict[str, int]) -> tuple[float, Any]:
        result = array.array("d", (0, 0))
        gradients = [np.empty((batch, *shape), self.program.plan.dtype) for shape in self.layout.shapes]
        pointers["losses"] = result.buffer_info()[0]
        point_at(pointers, "gradient", gradients)
        try:
            self.program.run(this_thread.workspace, batch, pointers)
        except Stopped as stop:
            raise stop.kind(str(stop)) from None
        return result[0], self.layout.structure.join(gradients)


_shortcuts: dict[Hashable, _Alone] = {}  # by the form of a call on plain arrays


def _remember(form: Hashable, alone: _Alone) -> None:
    if len(_shortcuts) >= MOST_SHORTCUTS:
        _shortcuts.clear()
    _shortcuts[form] = alone


def _sum_of(terms: Sequence[tuple[float, BaseLoss]]) -> Any:
    return Component.built_in["LossSum"].from_settings({"terms": tuple(terms)})  # which builds on this module


class BaseLoss(Component):
    """Losses add up, and take factors: `CrossEntropy() + 0.5 * Dice()`."""

    takes_logits: ClassVar[bool] = False
    takes_several: ClassVar[bool] = False  # outputs, or targets
    needs_targets: ClassVar[bool] = True

    def __call__(self, output: Any, y: Any = None, sample_weight: Any = None) -> tuple[float, Any]:
        """The mean loss, and its gradient with respect to the output."""
        is_plain = type(output) is type(y) is np.ndarray and sample_weight is None and not self.takes_several
        form = is_plain and (self, output.shape, output.strides, output.dtype, y.shape, y.strides, y.dtype)
        if known := form and _shortcuts.get((form, get_num_threads())):
            self.check_targets([labels := Rows(y, "y")], SINGLE, known.layout)
            if labels.ignored is None:
                return known.run(len(y), {numbered("output", 0): address(output), "y": address(y)})
        if isinstance(output, Symbolic):
            raise ValueError(
                f"{type(self).__name__} takes arrays, not tensors: write its terms in NumPy, or give the Trainer a "
                "dict with a loss for each output"
            )
        structure = Structure.of(output, "output") if self.takes_several else SINGLE
        given = structure.split(output, "output")
        outputs = [*map(as_rows, given, structure.names("output"), strict=True)]
        if empty := [rows for rows in outputs if not math.prod(rows.shape)]:
            raise ValueError(f"{empty[0].name} has no entries: its shape is {empty[0].shape}")
        batch, shapes = len(outputs[0]), tuple(rows.shape[1:] for rows in outputs)
        expect_count(outputs, batch)
        dtype = np.dtype(np.float32 if getattr(given[0], "dtype", None) == "f4" else float)
        layout = Layout(structure, shapes, shapes)
        targets = self.targets(y, "y", sample_weight, batch, layout)
        sizing = Cost(LOSS_WORK * sum(rows.row_size for rows in outputs)).sizing(batch)
        source_types = tuple(rows.in_place_type for rows in outputs)
        alone = _Alone(_program(self, sizing, dtype, source_types, Slot(0, 1, layout, targets.form)), layout)
        if form and targets.weights is None and all(rows.in_place_type for rows in (*outputs, *targets.arrays)):
            _remember((form, get_num_threads()), alone)
        pointers: dict[str, int] = {}
        stretch = Stretch(0, batch)
        _alive = [rows.supply(pointers, numbered("output", n), stretch, dtype) for n, rows in enumerate(outputs)]
        _alive_too = targets.supply(pointers, 0, stretch, dtype)
        return alone.run(batch, pointers)

    def targets(self, y: Any, name: str, sample_weight: Any, count: int, outputs: Layout) -> Targets:
        """Checks the targets of `count` samples of these outputs."""
        if y is None and self.needs_targets:
            raise ValueError(f"the loss needs targets, but {name} is missing")
        structure = Structure.of(y, name, ()) if self.takes_several else SINGLE
        if self.takes_several and isinstance(y, tuple) and all(getattr(member, "ndim", 0) for member in y):
            structure = Structure.of(y, name)
        arrays = [] if y is None else [*map(as_rows, structure.split(y, name), structure.names(name), strict=True)]
        weights = None if sample_weight is None else as_rows(sample_weight, "sample_weight")
        expect_count(arrays if weights is None else [*arrays, weights], count)
        layout = self.check_targets(arrays, structure, outputs)
        if weights is not None:
            weights.expect_samples_of(() if weights.has_samples_of(()) else self.weight_shape(outputs))
            weights.expect(lambda w: (w >= 0) & (w < np.inf), "a finite weight of at least 0")
        if arrays and arrays[0].ignored is not None:
            if math.prod(self.weight_shape(outputs)) != arrays[0].row_size:
                raise ValueError(f"{name} has ignored pixels, but a Loss in this sum has only one term a sample")
            weights = CountedRows(arrays[0], weights, self.weight_shape(outputs))
        weighting = (0, None) if weights is None else (math.prod(weights.shape[1:]), weights.in_place_type)
        names, source_types = tuple([rows.name for rows in arrays]), tuple([rows.in_place_type for rows in arrays])
        return Targets(arrays, weights, TargetForm(layout, names, source_types, *weighting))

    def check_targets(self, arrays: Sequence[Rows], structure: Structure, outputs: Layout) -> Layout:
        shapes = tuple(rows.shape[1:] for rows in arrays)
        return Layout(structure, shapes, shapes)

    def weight_shape(self, outputs: Layout) -> Shape:
        """Of one sample's weights, if they are not one number."""
        return ()

    def target_shape(self, y: Rows, shape: Shape) -> Shape:
        """Checks the targets of outputs of this shape, and returns one sample's shape."""
        return y.shape[1:]

    def has_separate_classes(self, outputs: int) -> bool:
        """For metrics: whether each of so many outputs is a yes or a no. If not, the classes exclude one another."""
        return outputs == 1

    def prepare_to_save(self, outputs: Layout) -> None:
        """For a loss that is saved as a graph."""

    def parts(self) -> tuple[tuple[float, BaseLoss], ...]:
        """(factor, loss) for each term of a sum."""
        return ((1.0, self),)

    def __add__(self, other: Any) -> BaseLoss:
        if isinstance(other, BaseLoss):
            return _sum_of([*self.parts(), *other.parts()])
        return self if isinstance(other, int) and other == 0 else NotImplemented  # `sum` starts with 0

    def __mul__(self, factor: Any) -> BaseLoss:
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        return _sum_of([(own * float(factor), loss) for own, loss in self.parts()])

    def __truediv__(self, divisor: float) -> BaseLoss:
        return self * (1 / divisor)

    __radd__, __rmul__ = __add__, __mul__

    def add_to(self, job: Job, outputs: Sequence[Symbolic], slot: Slot, is_training: bool) -> Seeds:
        """Adds the nodes that write the slot's result. Returns tensors with the loss's gradient at each."""
        raise NotImplementedError

    def add_penalty(self, plan: Plan, arrays: Arrays, names: Sequence[str]) -> None:
        """After backward, adds the calls for any term that depends on these weights themselves."""


@lru_cache(maxsize=64)
def _program(
    loss: BaseLoss, sizing: Sizing, dtype: np.dtype, source_types: tuple[str | None, ...], slot: Slot
) -> Program:
    with Job(Plan(sizing, dtype)) as job:
        job.label = Label("loss", "forward")
        sources = enumerate(zip(slot.layout.shapes, source_types, strict=True))
        outputs = [
            job.load(numbered("output", n), Value(shape), source, may_borrow=True) for n, (shape, source) in sources
        ]
        gradients: Mapping[int, Symbolic] = job.gradients(
            loss.add_to(job, outputs, slot, False), dict(enumerate(outputs))
        )
        for number, output in enumerate(outputs):
            job.deliver(
                gradients[number] if number in gradients else job.zeros(output.value), numbered("gradient", number)
            )
    return Program(job.lower())
