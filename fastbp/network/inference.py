"""`Network.predict`. Weights are folded and packed once, and stay so until they change."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.rows import Stretch
from fastbp.model.model import Model
from fastbp.network.engine import Engine, Inputs
from fastbp.network.pace import Pace
from fastbp.network.passes import NetworkJob, supply
from fastbp.network.shortcuts import Shortcuts
from fastbp.runtime.program import Program, numbered
from fastbp.runtime.scheduler import CONSTANTS
from fastbp.runtime.segment import Stopped
from fastbp.runtime.symbols import address
from fastbp.runtime.workspace import Workspace

OWN_WORKSPACE_BYTES = 2**21  # up to which a program keeps its constants while those of other batch sizes run


class _Room(Workspace):
    holds: tuple[Program, int] | None = None  # whose constants, of which revision of the weights


class _Ready(NamedTuple):
    program: Program
    room: _Room


class _Shortcut(NamedTuple):
    ready: _Ready
    model: Model
    call: Callable[..., None]


class Predictor:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._shared_room = _Room()
        self._pace = Pace(engine)
        self._shortcuts = Shortcuts[_Shortcut](engine)

    def predict(self, x: Any) -> Any:
        engine = self._engine
        with engine.lock:
            form = type(x) is np.ndarray and not engine.pauses.current and (x.strides, x.dtype)
            shortcut = form and self._shortcuts.find(form, (x.shape,))
            try:
                return self._repeat(shortcut, x) if shortcut else self._predict(x, form)
            except Stopped as stop:
                raise stop.kind(str(stop)) from None

    def _repeat(self, shortcut: _Shortcut, x: np.ndarray) -> Any:
        ready, model, call = shortcut
        batch, dtype = len(x), self._engine.arrays.dtype
        if ready.room.holds != (ready.program, self._engine.revision):
            self._prepare(ready)
        if not model.output_structure.keys:  # the usual case, without a list
            output = np.empty((batch, *model.output_shapes[0]), dtype)
            call(ready.room.address, batch, address(x), address(output))
            return output
        outputs = [np.empty((batch, *shape), dtype) for shape in model.output_shapes]
        call(ready.room.address, batch, address(x), *map(address, outputs))
        return model.output_structure.join(outputs)

    def _predict(self, x: Any, form: Any) -> Any:
        engine = self._engine
        inputs = model, (rows, *_) = engine.inputs(x)
        outputs = [np.empty((inputs.size, *shape), engine.arrays.dtype) for shape in model.output_shapes]
        names = [numbered("output", number) for number in range(len(outputs))]
        row_size = sum(rows.row_size for rows in inputs.arrays)
        for start, batch, steps in self._pace.runs(model, inputs.size, model.inference_rows, row_size):
            ready = self._ready(inputs, batch)
            if engine.pauses.current:  # our workspace may be in use, and the weights may change with no new revision
                ready = ready._replace(room=_Room())
            pointers = {name: address(output[start:]) for name, output in zip(names, outputs, strict=True)}
            _alive = supply(pointers, engine, inputs, Stretch(start, batch * steps))
            self._prepare(ready)
            ready.program.run(ready.room, batch, pointers, steps=steps)
            if form and inputs.is_as_given(x) and batch == inputs.size and ready.program.is_compiled:
                shortcut = _Shortcut(ready, model, ready.program.caller([rows.name, *names]))
                self._shortcuts.add(form, (x.shape,), model, shortcut)
        return model.output_structure.join(outputs)

    def _ready(self, inputs: Inputs, batch: int) -> _Ready:
        def build() -> _Ready:
            with NetworkJob(engine, inputs, batch, folds_constants=True) as job:
                job.deliver_outputs(job.network(is_training=False, may_borrow=True))
            program = Program(job.lower())
            return _Ready(program, _Room() if program.workspace_size <= OWN_WORKSPACE_BYTES else self._shared_room)

        engine = self._engine
        return engine.programs.get(("predict", engine.plan_key(inputs.model, batch), inputs.source_types), build)

    def _prepare(self, ready: _Ready) -> None:
        program, room = ready
        if room.holds != (program, self._engine.revision):
            room.holds = None
            room.reserve(program.workspace_size)
            if CONSTANTS in program.sections:
                program.run(room, program.plan.capacity, {}, CONSTANTS)
            room.holds = program, self._engine.revision
