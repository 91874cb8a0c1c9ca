"""A whole step as one program: reading the batch, forward, the loss and, in training, backward and the update."""

import array
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastbp.data import Stretch, write_batch
from fastbp.gradient_guard import explain, guard_gradients
from fastbp.network import Network
from fastbp.pace import Pace
from fastbp.recent import Recent
from fastbp.runtime.program import Program
from fastbp.runtime.segment import Segment, Stopped
from fastbp.runtime.symbols import address, reference
from fastbp.tracing import Tracer
from fastbp.training.datasets import Dataset, Examples
from fastbp.training.loss import Loss
from fastbp.training.metrics import Tally
from fastbp.training.optimizers import Optimizer
from fastbp.training.python_loss import PythonLoss, RunContext

NO_UPDATE = None, array.array("d")


class Steps:
    """Steps of one network under one loss. Without an optimizer they only evaluate."""

    shows_progress = True

    def __init__(self, net: Network, loss: Loss, optimizer: Optimizer | None) -> None:
        self.net, self.loss, self.optimizer = net, loss, optimizer
        self._programs, self._pace = Recent(16), Pace(net.engine)

    def _build(self, examples: Examples, batch: int, keeps_outputs: bool) -> Program:
        model, plan = self.net.engine.model, self.net.engine.plan(batch)
        tracer = Tracer(plan, model, training=self.optimizer is not None)
        output, backward = tracer.network(examples.x.in_place_type)
        if keeps_outputs:
            write_batch(plan, "outputs", output)
        delta = self.loss.trace(plan, output, examples.targets.form)
        if self.optimizer:
            backward(delta, None)
            self.loss.trace_penalty(plan, model)
            job = model.trainable, reference(model.gradients)
            self.optimizer.trace(plan, self.net, *job, guard_gradients(plan, model, *job))
            tracer.commit()
        return Program(plan)

    def program(
        self, examples: Examples, batch: int, steps: int = 1, keeps_outputs: bool = False
    ) -> tuple[Program, array.array]:
        """The program for these examples, and the learning rates of its next steps."""
        engine = self.net.engine
        update, rates = self.optimizer.prepare(self.net, engine.model.trainable, steps) if self.optimizer else NO_UPDATE
        data = examples.x.in_place_type, examples.targets.form
        key = batch, engine.parts(batch), data, keeps_outputs, engine.model.frozen, update
        return self._programs.get(key, lambda: self._build(examples, batch, keeps_outputs)), rates

    def run(
        self,
        examples: Examples,
        start: int,
        batch: int,
        steps: int,
        outputs: np.ndarray | None = None,
        ticks: Mapping[Segment, np.ndarray] | None = None,
    ) -> array.array:
        """Takes `steps` steps from row `start` on. Returns the mean loss and the total weight of each, in turn."""
        engine, dtype = self.net.engine, self.net.engine.model.dtype
        stretch, losses = Stretch(start, batch * steps, examples.order), array.array("d", (0, 0)) * steps
        inputs = {"losses": losses.buffer_info()[0], "outputs": 0 if outputs is None else address(outputs)}
        _alive = examples.x.supply(inputs, "x", stretch, dtype), examples.targets.supply(inputs, stretch, dtype)
        context = isinstance(self.loss, PythonLoss) and RunContext(examples.targets.y.take(stretch.rows), losses)
        with engine.lock:
            program, rates = self.program(examples, batch, steps, outputs is not None)
            inputs["rates"] = rates.buffer_info()[0]
            if self.optimizer:
                engine.begin_step()
            try:
                program.run(engine.workspace, inputs, steps=steps, context=context, ticks=ticks)
            except Stopped as stop:
                failed = Stretch(start + stop.step * batch, batch, examples.order)
                raise FloatingPointError(self._diagnosis(stop, examples, failed)) from None
            if self.optimizer:
                engine.end_step()
        return losses

    def step(self, x: Any, y: Any, sample_weight: Any) -> float:
        examples = Examples.checked(self.net, self.loss, x, y, sample_weight)
        return self.run(examples, 0, examples.size, 1)[0]

    def agree_on(self, results: dict[str, float]) -> dict[str, float]:
        """An epoch's results, as every process that takes part must see them."""
        return results

    def _diagnosis(self, stop: Stopped, examples: Examples, batch: Stretch) -> str:
        model = self.net.engine.model
        message = explain(stop, model, model.gradients)
        if self.optimizer:
            message += f" at step {self.optimizer.state(self.net).steps[0] + 1}, which was not taken"
        for source in (examples.x, examples.targets.y):
            if len(bad := np.nonzero(~np.isfinite(source.take(batch.rows)))[0]):
                row = batch.start + bad[0] if batch.order is None else batch.order[batch.start + bad[0]]
                return f"{message}: row {row} of {source.name} holds NaN or infinity"
        return f"{message}: the data is finite, so check its scale, or lower the learning rate"

    def sweep(self, data: Dataset, batch_size: int, tally: Tally, advance: Callable[[int], object]) -> None:
        """One pass. Arrays are cut into batches, and an iterable's batches are trained on as they come."""
        net = self.net
        for examples in [data] if isinstance(data, Examples) else data:
            batch = batch_size if examples is data or not self.optimizer else examples.size
            copied = [rows for rows in (examples.x, examples.targets.y) if rows.in_place_type is None]
            held = sum(math.prod(rows.shape[1:]) for rows in copied) + math.prod(net.output_shape)
            for start, size, steps in self._pace.runs(examples.size, batch, held):
                outputs = np.empty((size * steps, *net.output_shape), net.dtype) if tally.metrics else None
                tally.add_losses(self.run(examples, start, size, steps, outputs))
                if outputs is not None:
                    rows = Stretch(start, len(outputs), examples.order).rows
                    tally.add_outputs(outputs, examples.targets.y.take(rows))
                advance(steps)
