"""Runs a function of symbolic tensors, or its gradient, on users' arrays."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastbp.graph.symbolic import Symbolic
from fastbp.graph.values import Shape
from fastbp.lowering.job import Job
from fastbp.ops.prepared import Launch
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Program
from fastbp.runtime.sizing import Cost, Sizing
from fastbp.runtime.symbols import null


class Function(NamedTuple):
    """y = body(*settings, x, *weights), for a batch x of samples of `shapes[0]`, and weights of the other shapes."""

    body: Callable[..., Symbolic]
    settings: tuple
    shapes: tuple[Shape, ...]
    cost: Cost
    precision: str = "full"
    threads: int | None = None

    def forward(self, dtype: np.dtype, batch: int) -> Launch | None:
        """It takes x, the weights and room for y."""
        return _launch(self, None, dtype, batch)

    def backward(self, dtype: np.dtype, batch: int, given: int) -> Launch | None:
        """It takes the first few of x and the weights, which are all that it reads; δ; and room for each gradient."""
        return _launch(self._replace(cost=Cost(*(2 * work for work in self.cost))), given, dtype, batch)


def _launch(function: Function, given: int | None, dtype: np.dtype, batch: int) -> Launch | None:
    if not batch:
        return None
    program = _program(function, given, dtype, function.cost.sizing(batch, function.threads))
    launch, derived = program.only_segment().launch, [of(batch) for of in program.plan.derived.values()]
    return Launch(
        (lambda words: launch(words + derived)) if derived else launch, max(1, program.workspace_size), (batch,)
    )


@lru_cache(maxsize=64)
def _program(function: Function, given: int | None, dtype: np.dtype, sizing: Sizing) -> Program:
    plan, count = Plan(sizing, dtype, function.precision), len(function.shapes)
    with Job(plan) as job:
        pointers = [plan.external(f"input {n}") if given is None or n < given else null(dtype) for n in range(count)]
        inputs = [job.given(pointers[n], shape, is_batch=n == 0) for n, shape in enumerate(function.shapes)]
        y = function.body(*function.settings, *inputs)
        job.simplify([y.value])
        if given is None:
            job.deliver(y, "y")
        else:
            delta = job.given(plan.external("delta"), y.value.shape, is_batch=True)
            for number, gradient in job.gradients([(y, delta)], dict(enumerate(inputs))).items():
                job.deliver(gradient, f"gradient {number}")
    return Program(job.lower())
