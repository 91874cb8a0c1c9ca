"""`Network.forward` and `Network.backward`, and what the one keeps for the other."""

from typing import Any, NamedTuple

import numpy as np

from fastbp.data import SPARSE, Rows, Stretch, input_rows, read_batch, write_batch
from fastbp.engine import Engine
from fastbp.gradient_guard import explain, guard_gradients
from fastbp.passes.elementwise import NOTHING
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Program
from fastbp.runtime.segment import Stopped
from fastbp.runtime.symbols import address, reference
from fastbp.runtime.workspace import Workspace
from fastbp.tracing import Tracer

TO_INPUT, TO_WEIGHTS = "backward to the input", "backward to the weights"  # sections of the plan


class _Pass(NamedTuple):
    """The forward pass that `backward` belongs to."""

    program: Program
    trainable: tuple[str, ...]
    revision: int
    inputs: dict[str, int]
    sparse_x: Rows | None  # backward reads it where it lies; what it needs of dense input is in the workspace


class Tape:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._workspace = engine, Workspace()
        self._last: _Pass | None = None

    def forward(self, x: Any) -> np.ndarray:
        engine, model = self._engine, self._engine.model
        rows = input_rows(x, model.input_shape)
        if is_sparse := rows.in_place_type == SPARSE:
            rows = input_rows(rows.values.copy(), model.input_shape)
        if not len(rows):
            raise ValueError("x has no rows to train on")
        outputs = np.empty((len(rows), *model.output_shape), model.dtype)
        inputs = {"outputs": address(outputs)}
        _alive = rows.supply(inputs, "x", Stretch(0, len(rows)), model.dtype)
        with engine.lock:
            self._last, program = None, self._program(len(rows), rows.in_place_type)
            engine.revision += 1  # running statistics move
            engine.tape_handover.leave()
            self._run(program, inputs, "main")
            self._last = _Pass(program, model.trainable, engine.revision, inputs, rows if is_sparse else None)
        return outputs

    def backward(self, grad_output: Any, input_gradient: bool) -> np.ndarray | None:
        engine, model = self._engine, self._engine.model
        rows = Rows(grad_output, "grad_output").expect_samples_of(model.output_shape)
        with engine.lock:
            engine.tape_handover.collect()
            if (last := self._last) is None or last.revision != engine.revision:
                raise ValueError("backward needs a call of forward first, with no change of the weights since")
            if len(rows) != (batch := last.program.plan.batch):
                raise ValueError(f"expected grad_output with forward's {batch} rows, got {len(rows)}")
            if input_gradient and last.sparse_x is not None:
                raise ValueError("sparse input has no gradient: pass input_gradient=False")
            delta = np.ascontiguousarray(rows.take(slice(None)), model.dtype)
            dx = np.empty((batch if input_gradient else 0, *model.input_shape), model.dtype)
            engine.with_gradients = None
            engine.gradient_handover.leave()
            inputs = last.inputs | {"delta": address(delta), "dx": address(dx)}
            self._run(last.program, inputs, TO_INPUT if input_gradient else TO_WEIGHTS)
            engine.with_gradients = last.trainable
        return dx if input_gradient else None

    def _run(self, program: Program, inputs: dict[str, int], section: str) -> None:
        try:
            program.run(self._workspace, inputs, section)
        except Stopped as stop:
            raise FloatingPointError(explain(stop, self._engine.model, self._engine.model.gradients)) from None

    def _program(self, batch: int, source_type: str | None) -> Program:
        def build() -> Program:
            plan = self._plan(batch, source_type, borrow=True)
            if source_type != SPARSE and "x" in plan.pointers_used(TO_INPUT):  # by then, the caller may have changed it
                plan = self._plan(batch, source_type, borrow=False)
            return Program(plan)

        engine = self._engine
        return engine.programs.get(("forward", engine.model.frozen, batch, engine.parts(batch), source_type), build)

    def _plan(self, batch: int, source_type: str | None, borrow: bool) -> Plan:
        plan, model = self._engine.plan(batch), self._engine.model
        tracer = Tracer(plan, model, training=True)
        output, backward = tracer.network(source_type, borrow)
        write_batch(plan, "outputs", output)
        plan.barrier()
        tracer.commit()
        for section in [TO_WEIGHTS] if source_type == SPARSE else [TO_WEIGHTS, TO_INPUT]:
            plan.section(section)
            delta = read_batch(plan, "delta", model.output_shape, None, borrow=True)
            if section == TO_INPUT:
                write_batch(plan, "dx", backward(delta, NOTHING))
            else:
                backward(delta, None)
            guard_gradients(plan, model, model.trainable, reference(model.gradients))
        return plan
