"""Plans that work on PyTorch's own tensors, which are given by their addresses with each run.

Their inputs are "random state", "x 0", "x 1"…, "y 0", "y 1"…, and the gradients by those names after a "∂".
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastbp.graph.modes import Mode
from fastbp.graph.symbolic import Symbolic
from fastbp.graph.values import Graph, Value
from fastbp.lowering.job import Job
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Program
from fastbp.runtime.sizing import Sizing
from fastbp.runtime.symbols import Affine, Reference


def _signature(graph: Graph, values: list[Value]) -> Hashable:
    """Equal for graphs that compute the same."""
    numbers = {value: number for number, value in enumerate(values)}

    def name(value: Value) -> Hashable:
        return numbers[value] if value.constant is None else (value.shape, value.constant.tobytes())

    steps: list[Any] = []
    for op, inputs, outputs, _ in graph.nodes:
        steps.append((type(op), repr(vars(op)), *map(name, inputs)))
        numbers.update((value, number) for number, value in enumerate(outputs, len(numbers)))
    return *((value.shape, value.kind, value.is_batch) for value in values), *steps, *map(name, graph.outputs)


@dataclass(frozen=True)
class Task:
    """A graph, and a value for each tensor that it takes. Batches of different sizes mostly give equal tasks."""

    graph: Graph = field(compare=False)
    values: list[Value] = field(compare=False)
    signature: Hashable

    @staticmethod
    def of(graph: Graph, values: list[Value]) -> Task:
        return Task(graph, values, _signature(graph, values))


class Settings(NamedTuple):
    sizing: Sizing
    dtype: np.dtype
    precision: str


def program(task: Task, settings: Settings, wanted: Collection[int] = (), seeds: Collection[int] = ()) -> Program:
    """Forward and, if any inputs' gradients are `wanted`, a section "backward" from the outputs that are `seeds`."""
    plan = Plan(*settings)
    with Job(plan, plan.external("random state", np.int64).within(0, 2)) as job:

        def given(name: str, like: Value) -> Symbolic:
            return job.given(plan.external(name, like.kind.dtype(plan.dtype)), like.shape, like.is_batch, like.kind)

        tensors = [given(f"x {number}", value) for number, value in enumerate(task.values)]
        batches = [x for x in tensors if x.value.is_batch]
        weights = {name: tensors[int(name)] for name in task.graph.weights}
        # The graph holds dropout only while the module is in training mode.
        outputs, statistics = job.forward(task.graph, batches, weights, Mode(True))
        for number, y in enumerate(outputs):
            job.deliver(y, f"y {number}")
        job.commit((new, plan.external(f"x {name}").within(0, new.value.size)) for name, new in statistics.items())
        if wanted:
            job.section("backward")
            deltas = [(outputs[number], given(f"∂y {number}", outputs[number].value)) for number in seeds]
            for number, gradient in job.gradients(deltas, {number: tensors[number] for number in wanted}).items():
                job.deliver(gradient, f"∂x {number}")
    return Program(job.lower())


def pointers_used(program: Program, section: str) -> set[str]:
    """The names of the inputs that a section's calls are given."""
    words = [word for _, call in program.calls(section) for word in call.words if isinstance(word, Reference)]
    bases = [word.at_home().base for word in words]
    used = {term for base in bases if isinstance(base, Affine) for term in base.terms}
    return {name for name, term in program.plan.inputs.items() if term in used}
