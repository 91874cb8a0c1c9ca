"""`Network.predict`. Weights are folded and packed once, and stay so until they change."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastbp.data import Stretch, input_rows, write_batch
from fastbp.engine import Engine
from fastbp.pace import Pace
from fastbp.runtime.program import Program
from fastbp.runtime.symbols import address
from fastbp.runtime.threads import get_num_threads
from fastbp.runtime.workspace import Workspace
from fastbp.tracing import Tracer


class Predictor:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._workspace, self._pace = engine, Workspace(), Pace(engine)
        self._prepared: tuple[Program, int] | None = None  # whose weights, of which revision, are in the workspace
        self._last: tuple[Any, Callable[..., None]] | None = None  # for more inputs of one form

    def predict(self, x: Any) -> np.ndarray:
        engine, model = self._engine, self._engine.model
        with engine.lock:
            form = type(x) is np.ndarray and (x.shape, x.strides, x.dtype, engine.revision, get_num_threads())
            if self._last and form == self._last[0]:
                outputs = np.empty((len(x), *model.output_shape), model.dtype)
                self._last[1](self._workspace.address, address(x), address(outputs))
                return outputs
            self._last, rows = None, input_rows(x, model.input_shape)
            outputs, held = np.empty((len(rows), *model.output_shape), model.dtype), math.prod(model.input_shape)
            for start, batch, steps in self._pace.runs(len(rows), engine.inference_rows, held):
                inputs = {"outputs": address(outputs[start:])}
                _alive = rows.supply(inputs, "x", Stretch(start, batch * steps), model.dtype)
                self._program(batch, rows.in_place_type).run(self._workspace, inputs, steps=steps)
            if form and rows.values is x and rows.in_place_type and 0 < len(rows) <= engine.inference_rows:
                program = self._program(len(rows), rows.in_place_type)
                self._last = (form, program.caller(["x", "outputs"])) if program.is_compiled else None
        return outputs

    def _program(self, batch: int, source_type: str | None) -> Program:
        """With its weights prepared."""
        engine = self._engine

        def build() -> Program:
            plan = engine.plan(batch)
            plan.keep_weights()
            output, _ = Tracer(plan, engine.model, training=False).network(source_type, borrow=True)
            write_batch(plan, "outputs", output)
            return Program(plan)

        program = engine.programs.get(("predict", batch, engine.parts(batch), source_type), build)
        if self._prepared != (program, engine.revision):
            self._prepared = None
            program.run(self._workspace, {}, "weights")
            self._prepared = program, engine.revision
        return program
