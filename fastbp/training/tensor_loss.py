"""`Loss`: a user's loss on symbolic tensors, which becomes part of the step's graph."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.rows import Rows
from fastbp.data.structure import Structure
from fastbp.graph.modes import Mode
from fastbp.graph.ops.shapes import View
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Shape
from fastbp.kernels import losses
from fastbp.lowering.job import Job
from fastbp.model import functions, records
from fastbp.model.model import Model
from fastbp.model.parameter import stop_gradient
from fastbp.runtime.plan import Block, Plan
from fastbp.support.components import Describer
from fastbp.support.recent import Recent
from fastbp.training.base_loss import NO_ARRAYS, BaseLoss, Layout, Seeds, Slot
from fastbp.training.kernel_loss import Operands, Weigh
from fastbp.training.losses import ElementwiseLoss

WITHOUT_FUNCTION = (
    "This loss was loaded without its function: for other data, make a new Trainer with fb.Loss(function)"
)


class _Mean(ElementwiseLoss):
    """Of terms that are given."""

    def add_calls(self, plan: Plan, operands: Operands) -> tuple[Block, losses.Weighting]:
        return self.add_criterion(plan, operands, losses.GIVEN)


def mean_of(terms: Symbolic, slot: Slot, weights: Sequence[Symbolic]) -> Seeds:
    """Makes their mean the slot's result. There is one tensor of weights, or none."""
    return [(terms, emit(Weigh(_Mean(), slot), terms, terms, *weights))]


class _Reading(NamedTuple):
    """The function as a model, whose inputs are the outputs and then the targets."""

    outputs: Structure
    targets: Structure
    model: Model

    @property
    def needs_targets(self) -> bool:
        return any(self.model.used_inputs[self.outputs.size :])


class Loss(BaseLoss):
    """A loss written on tensors: `function(output, y)` gives one term for each sample, and the loss is their mean.

    It is compiled, differentiated and saved as a graph. `output` and `y` may be dicts, and y may be absent.
    """

    takes_several = True
    needs_targets = False

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise ValueError(f"Loss takes a function (output, y) of symbolic tensors, got {function!r}")
        self._start(function, None)

    def _start(self, function: Callable[..., Any] | None, reading: _Reading | None) -> None:
        self._function = function
        self._latest = reading
        self._readings = Recent(8)

    def _read(self, outputs: Layout, targets: Layout) -> _Reading:
        def on_tensors(*tensors: Symbolic) -> Any:
            assert self._function
            count = len(outputs.shapes)
            output = outputs.structure.join(tensors[:count])
            try:
                inspect.signature(self._function).bind(None, None)
            except TypeError:
                return self._function(output)
            return self._function(output, targets.structure.join(tensors[count:]) if targets.shapes else None)

        shapes = *outputs.declared, *targets.declared
        try:
            model = Model(functions.read(on_tensors, Structure(tuple(range(len(shapes)))), shapes).definition)
        except ValueError as error:
            raise ValueError(f"the loss{'' if targets.shapes else ', which was given no y'}: {error}") from error
        if model.weights:
            raise ValueError(
                f"a loss can have no weights, but has {next(iter(model.weights))}: let the network return them"
            )
        if model.output_shapes not in (((),), ((1,),)):
            found = model.output_structure.join(model.graph.outputs)
            raise ValueError(
                f"the loss must give one term for each sample, got {found}: take a mean or a sum over the other axes"
            )
        return _Reading(outputs.structure, targets.structure, model)

    def _reading(self, outputs: Layout, targets: Layout) -> _Reading:
        if self._function:
            key = outputs._replace(shapes=()), targets._replace(shapes=())
            self._latest = self._readings.get(key, lambda: self._read(outputs, targets))
        assert self._latest
        return self._latest

    def check_targets(self, arrays: Sequence[Rows], structure: Structure, outputs: Layout) -> Layout:
        shapes = tuple(rows.shape[1:] for rows in arrays)
        targets = Layout(structure, shapes, tuple(_declared(shape, outputs) for shape in shapes))
        reading = self._reading(outputs, targets)
        if self._function:
            return targets
        saved = reading.model.input_shapes
        fits = len(saved) >= len(outputs.shapes) and all(map(_fits, outputs.shapes, saved, strict=False))
        if reading.outputs != outputs.structure or not fits:
            raise ValueError(f"the loss was saved for other outputs than {outputs.shapes}. {WITHOUT_FUNCTION}")
        if not reading.needs_targets:
            return NO_ARRAYS
        wanted = dict(zip(reading.targets.keys or [None], saved[len(outputs.shapes) :], strict=False))
        given = dict(zip(structure.keys or [None], arrays, strict=False))
        found = [rows.sample_shape(wanted[key]) if key in wanted else None for key, rows in given.items()]
        if len(given) != len(wanted) or None in found:
            raise ValueError(
                f"the loss was saved for targets of {reading.targets.join([*wanted.values()])}. {WITHOUT_FUNCTION}"
            )
        return Layout(structure, tuple(found), tuple(found))  # type: ignore[arg-type]

    def add_to(self, job: Job, outputs: Sequence[Symbolic], slot: Slot, is_training: bool) -> Seeds:
        reading, weights = self._reading(slot.layout, slot.form.layout), slot.weights(job)
        if weights:  # padding may hold NaN, which a gradient of 0 would not stop
            counts = [emit(View((1,) * len(output.value.shape)), weights[0]) > 0 for output in outputs]
            outputs = [np.where(c, output, stop_gradient(output)) for c, output in zip(counts, outputs, strict=True)]  # type: ignore[misc]
        operands = list(outputs)
        if reading.needs_targets:
            by_key = dict(zip(slot.form.layout.structure.keys or [None], slot.targets(job), strict=True))
            operands += [by_key[key] for key in reading.targets.keys or [None]]
        operands += [
            job.zeros(value.like((1,) * len(value.shape))) for value in reading.model.graph.inputs[len(operands) :]
        ]
        model = reading.model
        if model.has_open_sizes:
            model = Model(model.definition, [x.value.shape for x in operands])
        (terms,), _ = job.forward(model.graph, operands, {}, Mode(is_training))
        return mean_of(terms, slot, weights)

    def prepare_to_save(self, outputs: Layout) -> None:
        """Before its first use, it takes the targets to be like the outputs, or to be labels."""
        labels = Layout(outputs.structure, *[tuple(shape[:-1] for shape in outputs.declared)] * 2)
        for targets in (outputs, labels):
            with suppress(ValueError):
                if not self._latest:
                    self._reading(outputs, targets)

    def saved_settings(self, describer: Describer) -> dict[str, Any]:
        if not self._latest:
            raise ValueError(
                "the graph of this Loss depends on its targets: call step, fit or evaluate before you save it"
            )
        outputs, targets, model = self._latest
        keys = {"output_keys": describer.plain(outputs.keys), "target_keys": describer.plain(targets.keys)}
        return {"graph": records.describe(model.definition, describer), **keys}

    @classmethod
    def from_saved(cls, settings: dict[str, Any], custom: Mapping[str, Any]) -> Loss:
        loss = cls.__new__(cls)
        loss._load(settings, custom)
        return loss

    def _load(self, settings: dict[str, Any], custom: Mapping[str, Any]) -> None:
        structures = [
            Structure.checked(settings.get(f"{end}_keys"), f"a loss's {end}s") for end in ("output", "target")
        ]
        model = records.rebuild_model(settings.get("graph"), custom, {})
        if model.weights or model.output_shapes not in (((),), ((1,),)):
            raise ValueError("the graph of its loss is damaged")
        self._start(None, _Reading(structures[0], structures[1], model))

    def _pickled_state(self) -> dict[str, Any]:
        """Most functions cannot be pickled."""
        if not self._latest:
            return {"function": self._function}
        describer = Describer()
        return {"settings": self.saved_settings(describer), "custom": describer.custom}

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        if "function" in state:
            self._start(state["function"], None)
        else:
            self._load(state["settings"], state["custom"])

    def __deepcopy__(self, memo: Any) -> Loss:
        return self


def _fits(shape: Shape, saved: Shape) -> bool:
    return len(shape) == len(saved) and all(size in (own, None) for own, size in zip(shape, saved, strict=True))


def _declared(shape: Shape, outputs: Layout) -> Shape:
    """A target's size is taken to change if it equals that of an output which does."""
    pairs = [
        pair
        for own, declared in zip(outputs.shapes, outputs.declared, strict=True)
        for pair in enumerate(zip(own, declared, strict=True))
    ]
    open_sizes = {(axis, size) for axis, (size, declared) in pairs if declared is None}
    return tuple(None if (axis, size) in open_sizes else size for axis, size in enumerate(shape))
