"""An exponential moving average of a network's weights and running statistics, kept as a second network."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastbp.kernels import copying, updates
from fastbp.lowering.thresholds import LINE
from fastbp.network import Network, files
from fastbp.network.gradient_guard import spans
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Program
from fastbp.runtime.sizing import Sizing
from fastbp.runtime.symbols import WORD, null, reference
from fastbp.support.checks import real_number, whole_number

ONE = np.ones(1, WORD)


def no_average(plan: Plan) -> updates.Average:
    return updates.Average(null(plan.dtype), null(WORD), 0.0)


class MovingAverage:
    """average = decay·average + (1 − decay)·weights, after each step. As in PyTorch, the first step copies them."""

    def __init__(self, source: Network, decay: float) -> None:
        self.decay = real_number(decay, "ema", 0, 1, strict="most")
        self.net = source.copy()
        self.net.engine.columns = source.columns
        self._source = source.engine
        self.steps = np.zeros(1, WORD)  # which the plan counts

    def add_calls(self, plan: Plan, updated: Container[str]) -> updates.Average:
        """For all arrays but those that the optimizer updates. It does the rest, with the result."""
        arrays, earlier = self._source.arrays, plan.buffer(1, WORD)
        plan.split(1).call(copying.copy, self.steps, earlier, 1)
        average = updates.Average(reference(self.net.engine.arrays.values), earlier, self.decay)
        others = sorted(
            (name for name in arrays.slots if name not in updated), key=lambda name: arrays.slots[name].start
        )
        for span in spans(arrays, dict.fromkeys(others, 0)):
            block = plan.split(span.size, LINE)
            own = average._replace(values=span.of(average.values, block))
            block.call(updates.follow, span.of(reference(arrays.values), block), own, block.count, awaits_checks=True)
        plan.split(1).call(copying.count_up, self.steps, ONE, 1, awaits_checks=True)
        return average

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around a run that updates it."""
        with self.net.engine.lock:
            self.note_change()
            try:
                yield
            finally:
                self.note_change()  # a user's loss may have called it meanwhile

    def note_change(self, *_: Any) -> None:
        self.net.engine.change_weights()

    def update(self) -> None:
        """In a pass of its own."""

        def build() -> Program:
            plan = Plan(Sizing.exactly(1, 1), self.net.dtype)
            self.add_calls(plan, ())
            return Program(plan)

        with self.changing():
            self._source.programs.get(self, build).run(self._source.workspace, 1, {})

    def to_record(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays = {f"averaged/{name}": array for name, array in self.net.state_dict().items()}
        return {"decay": self.decay, "steps": self.steps.item()}, arrays

    def restore(self, record: files.Record) -> None:
        own = self.net.engine.arrays
        steps = whole_number(record.section("average")["steps"], "the average's steps", 0, 2**62)
        self.net.load_state_dict(record.arrays("averaged", own.shapes(own.slots)))
        self.steps[:] = steps
