"""A whole step as one program: reading the batch, forward, the loss and, in training, backward and the update."""

import array
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.rows import Stretch
from fastbp.network import Network
from fastbp.network.engine import KEPT_PROGRAMS, Found
from fastbp.network.gradient_guard import explain, guard_gradients
from fastbp.network.pace import Pace
from fastbp.network.passes import NetworkJob, supply
from fastbp.network.pauses import Pauses
from fastbp.runtime.loops import Label, PythonCall
from fastbp.runtime.program import Program, point_at
from fastbp.runtime.segment import Segment, Stopped
from fastbp.runtime.symbols import reference
from fastbp.runtime.workspace import Workspace
from fastbp.support.recent import Recent
from fastbp.training.averaging import MovingAverage, no_average
from fastbp.training.datasets import Dataset, Examples
from fastbp.training.metrics import Tally
from fastbp.training.objective import Objective
from fastbp.training.optimizer_state import OptimizerState
from fastbp.training.optimizers import Gradients, Optimizer
from fastbp.training.python_loss import PythonLoss, RunContext

NO_UPDATE = None, array.array("d"), False
Outputs = Sequence[np.ndarray]


class Step(NamedTuple):
    program: Program
    found: Found | None  # in training


def _ask_rate(optimizer: Optimizer, state: OptimizerState, pauses: Pauses, context: RunContext, step: int) -> None:
    context.rates[2 * step], context.rates[2 * step + 1] = optimizer.rates(state, pauses)


class Steps:
    """Steps of one network under one objective. Without an optimizer they only evaluate."""

    shows_progress = True
    average: MovingAverage | None = None  # set before the first step

    def __init__(self, net: Network, objective: Objective, optimizer: Optimizer | None) -> None:
        self.net = net
        self.objective = objective
        self.optimizer = optimizer
        self._programs = Recent(KEPT_PROGRAMS)
        self._pace = Pace(net.engine)
        self.losses = array.array("d")  # of the latest run, which fills them in as it goes

    def _build(self, examples: Examples, batch: int, keeps_outputs: bool, asks_rates: bool) -> Step:
        engine, optimizer = self.net.engine, self.optimizer
        gradients, model = reference(engine.arrays.gradients), examples.inputs.model
        marks = {name: reference(bits) for name, bits in engine.arrays.marks.items()}
        if optimizer:
            self.objective.refuse_moved_pixels(model, examples.forms)
        with NetworkJob(engine, examples.inputs, batch) as job:
            if optimizer and asks_rates:
                job.plan.python(partial(_ask_rate, optimizer, optimizer.state(self.net), engine.pauses))
            outputs = job.network(is_training=optimizer is not None, may_borrow=examples.order is None)
            if keeps_outputs:
                job.deliver_outputs(outputs)
            seeds = self.objective.add_to(job, model, outputs, examples.forms, optimizer is not None)
            if not optimizer:
                return Step(Program(job.lower()), None)
            found, _ = job.backward(seeds, gradients, {}, marks)
            job.commit_statistics()
        if found.trainable and not found.reached:
            raise ValueError("the loss depends on no weight that may learn, so training would do nothing")
        plan = job.lower()
        self.objective.heads[0].loss.add_penalty(plan, engine.arrays, found.reached)
        norm = guard_gradients(plan, engine.arrays, found.reached, gradients, marks)
        plan.label = Label("average", "update")
        average = self.average.add_calls(plan, found.reached) if self.average else no_average(plan)
        optimizer.add_update(plan, self.net, found.reached, Gradients(gradients, norm, marks), average)
        if self.average and plan.calls_python:  # which may call the averaged network
            plan.sections["main"].insert(0, PythonCall(self.average.note_change, (), (), plan.label))
        return Step(Program(plan), found)

    def prepared(
        self, examples: Examples, batch: int, steps: int = 1, keeps_outputs: bool = False
    ) -> tuple[Step, array.array]:
        """The step for these examples, and the learning rates of the next few."""
        engine = self.net.engine
        update, rates, asks_rates = NO_UPDATE
        if self.optimizer:
            # A user's schedule may look at the network, so each step of a run asks it when its turn has come.
            asks_rates = steps > 1 and self.optimizer.has_own_schedule
            update, rates = self.optimizer.prepare(self.net, engine.trainable, 0 if asks_rates else steps)
            if asks_rates:
                rates = array.array("d", [0, 0]) * steps
        data = examples.inputs.source_types, examples.order is None, examples.forms
        key = (
            engine.plan_key(examples.inputs.model, batch),
            data,
            self.objective.weights,
            keeps_outputs,
            asks_rates,
            update,
        )
        return self._programs.get(key, lambda: self._build(examples, batch, keeps_outputs, asks_rates)), rates

    def run(
        self,
        examples: Examples,
        start: int,
        batch: int,
        steps: int,
        outputs: Outputs = (),
        ticks: Mapping[Segment, np.ndarray] | None = None,
    ) -> array.array:
        """Takes `steps` steps from row `start` on. Returns the mean loss and the total weight of each head of each."""
        engine, heads = self.net.engine, self.objective.heads
        stretch = Stretch(start, batch * steps, examples.order)
        losses = array.array("d", (0, 0)) * (steps * len(heads))
        pointers = {"losses": losses.buffer_info()[0]}
        point_at(pointers, "output", outputs)
        alive, for_python = [supply(pointers, engine, examples.inputs, stretch)], {}
        for slot, (head, targets) in enumerate(zip(heads, examples.targets, strict=True)):
            alive.append(targets.supply(pointers, slot, stretch, engine.arrays.dtype))
            if isinstance(head.loss, PythonLoss):
                for_python[slot] = [rows.take(stretch.rows) for rows in targets.arrays]
        with engine.lock, self.average.changing() if self.average else nullcontext():
            (program, found), rates = self.prepared(examples, batch, steps, bool(outputs))
            pointers["rates"] = rates.buffer_info()[0]
            if self.optimizer:
                engine.begin_step()
                self.losses = losses
                engine.columns.update(examples.columns | engine.columns)
            workspace = Workspace() if engine.pauses.current else engine.workspace
            try:
                program.run(
                    workspace, batch, pointers, steps=steps, context=RunContext(for_python, losses, rates), ticks=ticks
                )
            except Stopped as stop:
                failed = Stretch(start + stop.step * batch, batch, examples.order)
                raise stop.kind(self._diagnosis(stop, found, examples, failed)) from None
            if self.optimizer:
                engine.found = found
        return losses

    def step(self, x: Any, y: Any, sample_weight: Any) -> float:
        examples = Examples.checked(self.net, self.objective, x, y, sample_weight)
        return self.objective.total(self.run(examples, 0, examples.size, 1)[::2])

    def agree_on(self, results: dict[str, float]) -> dict[str, float]:
        """An epoch's results, as every process that takes part must see them."""
        return results

    def _diagnosis(self, stop: Stopped, found: Found | None, examples: Examples, batch: Stretch) -> str:
        arrays = self.net.engine.arrays
        message = explain(stop, arrays, arrays.gradients, found.reached if found else ())
        if self.optimizer:
            message += f" at step {self.taken + 1}, which was not taken"
        if stop.kind is not FloatingPointError:
            return message
        for source in examples.arrays:
            if len(bad := np.nonzero(~np.isfinite(source.take(batch.rows)))[0]):
                row = batch.start + bad[0] if batch.order is None else batch.order[batch.start + bad[0]]
                return f"{message}: row {row} of {source.name} holds NaN or infinity"
        return f"{message}: the data is finite, so check its scale, or lower the learning rate"

    def sweep(
        self,
        data: Dataset,
        batch_size: int | None,
        tally: Tally,
        advance: Callable[[int], object],
        one_by_one: bool = False,
    ) -> None:
        """One pass. Arrays are cut into batches, and an iterable's batches are trained on as they come.

        On arrays it starts after the rows that `tally` has counted. However it ends, `tally` has every step taken.
        `advance` hears how many steps each run took, which is 1 if they go `one_by_one`.
        """
        for examples in [data] if isinstance(data, Examples) else data:
            examples.check_columns(self.net.columns)  # the network may have learned them since they were checked
            model = examples.inputs.model
            batch = (batch_size or model.inference_rows) if examples is data or not self.optimizer else examples.size
            copied = sum(rows.row_size for rows in examples.arrays if rows.in_place_type is None)
            held = copied + sum(map(math.prod, model.output_shapes))
            first_row = tally.rows if examples is data else 0
            for start, size, steps in self._pace.runs(model, examples.size, batch, held, first_row):
                at_once = 1 if one_by_one else steps
                for first in range(start, start + size * steps, size * at_once):
                    self._tallied_run(examples, first, size, at_once, tally)
                    advance(at_once)

    @property
    def last_loss(self) -> float:
        return self.objective.total(self.losses[-2 * len(self.objective.heads) :: 2])

    @property
    def taken(self) -> int:
        """The optimizer's count of steps, which compiled code advances together with the weights."""
        return self.optimizer.state(self.net).steps if self.optimizer else 0

    def new_outputs(self, examples: Examples, rows: int) -> Outputs:
        return [np.empty((rows, *shape), self.net.dtype) for shape in examples.inputs.model.output_shapes]

    def _tallied_run(self, examples: Examples, start: int, batch: int, steps: int, tally: Tally) -> None:
        outputs = self.new_outputs(examples, batch * steps) if tally.needs_outputs else ()
        sums_before = tally.sums
        taken_before = self.taken
        try:
            tally.add_losses(self.run(examples, start, batch, steps, outputs))
            tally.add_rows(examples, start, batch * steps, outputs)
        except BaseException:  # it may have come before, amid or after the steps, or amid the counting
            tally.sums = sums_before
            if done := min(self.taken - taken_before, steps):
                tally.add_losses(self.losses[: 2 * done * len(self.objective.heads)])
                tally.add_rows(examples, start, batch * done, outputs)
            raise
