"""`Network.forward`, `backward` and `vjp`, and what a forward pass keeps for its backward."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.rows import SPARSE, Rows, Stretch, as_rows, input_rows
from fastbp.graph.values import Kind
from fastbp.model.model import Model
from fastbp.network.engine import Engine, Found, Inputs
from fastbp.network.gradient_guard import explain, guard_gradients
from fastbp.network.passes import NetworkJob, supply
from fastbp.network.shortcuts import Shortcuts
from fastbp.runtime.layout import aligned_zeros
from fastbp.runtime.loops import Label
from fastbp.runtime.program import Program, numbered, point_at
from fastbp.runtime.segment import Stopped
from fastbp.runtime.symbols import address
from fastbp.runtime.workspace import Workspace

TO_INPUT, TO_WEIGHTS = "backward to the input", "backward to the weights"  # sections of the plan
UNANSWERED = (
    "only the last forward is kept, and it has had its backward, while an earlier forward has had none: call each "
    "backward right after its own forward, or use net.vjp, which keeps each pass. For outputs alone, use predict"
)
STALE = "backward needs a call of forward first, with no change of the weights since"


class _Ready(NamedTuple):
    """What all passes of one plan share."""

    program: Program
    found: Found
    model: Model
    differentiable: list[int]  # the numbers of the inputs that are neither indices nor sparse
    source_types: tuple[str | None, ...]


class _Start(NamedTuple):
    """Checked inputs, and their plan."""

    ready: _Ready
    batch: int
    pointers: dict[str, int]
    alive: Any
    inputs: Sequence[Rows] = ()  # unless the input is a plain array


class _Pass(NamedTuple):
    """A forward pass that has run. What backward needs of dense inputs is in the workspace."""

    ready: _Ready
    batch: int
    workspace: Workspace
    pointers: dict[str, int]
    alive: Any  # the sparse inputs that those point to
    weights_revision: int


class Tape:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._workspace = Workspace()
        self._shortcuts = Shortcuts[_Ready](engine)
        self._idle: list[Workspace] = []  # of passes that `vjp` has made and its caller dropped
        self._last: _Pass | None = None
        self._is_answered = False  # whether the last pass has had a backward
        self._follows_unanswered = False  # so that a second backward is probably meant for the pass before

    def forward(self, x: Any, is_training: bool) -> Any:
        engine = self._engine
        with engine.lock:
            start = self._start(x, is_training)
            is_current = self._last is not None and self._last.weights_revision == engine.weights_revision
            self._follows_unanswered = is_current and not self._is_answered
            self._is_answered = False
            self._last = None
            engine.tape_handover.leave()
            outputs, self._last = self._forward(start, is_training, self._workspace)
        return outputs

    def backward(self, grad_output: Any, wants_inputs: bool) -> Any:
        engine = self._engine
        with engine.lock:
            engine.tape_handover.collect()
            if (last := self._last) is None or last.weights_revision != engine.weights_revision:
                raise ValueError(STALE)
            if self._is_answered and self._follows_unanswered:
                raise ValueError(UNANSWERED)
            if wants_inputs and last.ready.source_types == (SPARSE,):
                raise ValueError("sparse input has no gradient: pass input_gradient=False")
            deltas = self._deltas(last, grad_output)
            engine.found = None
            engine.gradient_handover.leave()
            gradients = self._backward(last, deltas, engine.arrays.gradients, wants_inputs)
            engine.found = last.ready.found
            self._is_answered = True
        return gradients

    def vjp(self, x: Any, is_training: bool) -> tuple[Any, Callable[[Any], Any]]:
        engine = self._engine
        with engine.lock:
            start = self._start(x, is_training)
            workspace = self._idle.pop() if self._idle else Workspace()
            outputs, own = self._forward(start, is_training, workspace)

        def backward(grad_output: Any) -> tuple[Any, dict[str, np.ndarray]]:
            """(the input's gradient, {name: gradient}), for as long as the weights have not changed."""
            flat = aligned_zeros(engine.arrays.learned_size, engine.arrays.dtype)
            with engine.lock:
                if own.weights_revision != engine.weights_revision:
                    raise ValueError("the weights have changed since this pass: call vjp again")
                gradients = self._backward(own, self._deltas(own, grad_output), flat, wants_inputs=True)
            return gradients, {name: engine.arrays.slots[name].view(flat) for name in own.ready.found.trainable}

        weakref.finalize(backward, _keep_idle, self._idle, workspace)
        return outputs, backward

    def _checked(self, x: Any) -> Inputs:
        """Backward reads sparse input where it lies, so that is copied."""
        inputs = self._engine.inputs(x)
        if not inputs.size:
            raise ValueError("x has no rows to train on")
        if SPARSE not in inputs.source_types:
            return inputs
        arrays = [
            input_rows(r.values.copy(), r.name, r.shape[1:], {}) if r.in_place_type == SPARSE else r
            for r in inputs.arrays
        ]
        return inputs._replace(arrays=arrays)

    def _start(self, x: Any, is_training: bool) -> _Start:
        engine = self._engine
        form = type(x) is np.ndarray and (is_training, x.strides, x.dtype)
        if ready := form and self._shortcuts.find(form, (x.shape,)):
            return _Start(ready, len(x), {"x": address(x)}, x)
        inputs = self._checked(x)
        key = "forward", is_training, engine.plan_key(inputs.model, inputs.size), inputs.source_types
        ready = engine.programs.get(key, lambda: self._build(inputs, is_training))
        if form and inputs.is_as_given(x):
            self._shortcuts.add(form, (x.shape,), inputs.model, ready)
        pointers: dict[str, int] = {}
        alive = supply(pointers, engine, inputs, Stretch(0, inputs.size))
        return _Start(ready, inputs.size, pointers, (inputs, alive), inputs.arrays)

    def _forward(self, start: _Start, is_training: bool, workspace: Workspace) -> tuple[Any, _Pass]:
        engine = self._engine
        ready, batch, pointers, alive, inputs = start
        outputs = [np.empty((batch, *shape), engine.arrays.dtype) for shape in ready.model.output_shapes]
        point_at(pointers, "output", outputs)
        kept = alive if SPARSE in ready.source_types else None
        done = _Pass(ready, batch, workspace, pointers, kept, engine.weights_revision)
        engine.revision += is_training  # running statistics move
        self._run(done, "main", engine.arrays.gradients)
        for rows in inputs:
            if rows.columns and is_training:
                engine.columns.setdefault(rows.name, rows.columns)
        return ready.model.output_structure.join(outputs), done

    def _deltas(self, done: _Pass, grad_output: Any) -> list[np.ndarray]:
        """Of several outputs, one that is None or left out counts as zeros."""
        model, dtype = done.ready.model, self._engine.arrays.dtype
        structure, deltas = model.output_structure, []
        is_plain = type(grad_output) is np.ndarray and not structure.keys
        if is_plain and grad_output.dtype is dtype and grad_output.shape == (done.batch, *model.output_shapes[0]):
            return [np.ascontiguousarray(grad_output)]
        given = structure.split(grad_output, "grad_output", needs_all=False)
        for delta, name, shape in zip(given, structure.names("grad_output"), model.output_shapes, strict=True):
            rows = as_rows(np.zeros((done.batch, *shape), dtype) if delta is None and structure.keys else delta, name)
            if len(rows.expect_samples_of(shape)) != done.batch:
                raise ValueError(f"expected {name} with forward's {done.batch} rows, got {len(rows)}")
            deltas.append(np.ascontiguousarray(rows.take(slice(None)), dtype))
        return deltas

    def _backward(self, done: _Pass, deltas: list[np.ndarray], flat: np.ndarray, wants_inputs: bool) -> Any:
        model, pointers = done.ready.model, done.pointers
        pointers["gradients"] = address(flat)
        if flat is self._engine.arrays.gradients:
            self._engine.arrays.mark_all_rows()
        point_at(pointers, "delta", deltas)
        if not wants_inputs:
            return self._run(done, TO_WEIGHTS, flat)
        gradients: list[np.ndarray | None] = [None] * len(model.input_shapes)
        for number in done.ready.differentiable:
            gradient = gradients[number] = np.empty((done.batch, *model.input_shapes[number]), flat.dtype)
            pointers[numbered("gradient", number)] = address(gradient)
        self._run(done, TO_INPUT, flat)
        return model.input_structure.join(gradients)

    def _run(self, done: _Pass, section: str, flat: np.ndarray) -> None:
        try:
            done.ready.program.run(done.workspace, done.batch, done.pointers, section)
        except Stopped as stop:
            raise stop.kind(explain(stop, self._engine.arrays, flat, done.ready.found.reached)) from None

    def _build(self, inputs: Inputs, is_training: bool) -> _Ready:
        differentiable = _differentiable(inputs)
        with NetworkJob(self._engine, inputs, inputs.size) as job:
            flat = job.plan.external("gradients")
            outputs = job.network(is_training, may_borrow=True)
            job.deliver_outputs(outputs)
            job.commit_statistics()
            for section, numbers in ((TO_WEIGHTS, []), (TO_INPUT, differentiable)):
                job.section(section)
                job.label = Label("output", "backward")
                seeds = [(y, job.load(numbered("delta", n), y.value, may_borrow=True)) for n, y in enumerate(outputs)]
                found, gradients = job.backward(seeds, flat, {number: job.inputs[number] for number in numbers}, {})
                for number in numbers:
                    gradient = gradients[number] if number in gradients else job.zeros(job.inputs[number].value)
                    job.deliver(gradient, numbered("gradient", number))
        plan = job.lower()
        for section in (TO_WEIGHTS, TO_INPUT):
            plan.section(section)
            guard_gradients(plan, self._engine.arrays, found.reached, flat, {})
        return _Ready(Program(plan), found, inputs.model, differentiable, inputs.source_types)


def _differentiable(inputs: Inputs) -> list[int]:
    pairs = enumerate(zip(inputs.model.graph.inputs, inputs.source_types, strict=True))
    return [number for number, (value, source) in pairs if value.kind is Kind.REAL and source != SPARSE]


def _keep_idle(idle: list[Workspace], workspace: Workspace) -> None:
    """A few, for fresh memory is slow to touch."""
    if len(idle) < 4:
        idle.append(workspace)
