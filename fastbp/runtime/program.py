"""A finished plan, scheduled, placed in memory and ready to run."""

import ctypes
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from fastbp.runtime import layout
from fastbp.runtime.fetching import add_errands
from fastbp.runtime.loops import Call, Loop, PythonCall
from fastbp.runtime.plan import Plan
from fastbp.runtime.pool import as_word
from fastbp.runtime.scheduler import schedule
from fastbp.runtime.segment import Segment
from fastbp.runtime.symbols import FIRST_SAMPLE, WORKSPACE, Affine, Buffer, Reference, Tensor, address
from fastbp.runtime.workspace import Workspace


@cache
def numbered(word: str, number: int) -> str:
    """The name of one of several inputs of a kind."""
    return f"{word} {number}"


def point_at(inputs: dict[str, int], word: str, arrays: Iterable[np.ndarray]) -> None:
    for number, array in enumerate(arrays):
        inputs[numbered(word, number)] = address(array)


class Program:
    """A plan that can run. It holds no state of a run, so threads may share it, each with its own workspace."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.sections = schedule(plan)
        self._addresses, self.workspace_size = layout.place(self.sections, plan.parts)
        for section in self.sections:
            for loop in self.loops(section):
                add_errands(loop, self.resolve)
        self._segments: dict[str, list[Segment | PythonCall]] = {}
        self._derived = [(plan.inputs[name] - WORKSPACE, of_batch) for name, of_batch in plan.derived.items()]
        self.is_compiled = not plan.calls_python

    def resolve(self, word: Any) -> Affine:
        """An argument of a call, as the runner works it out."""
        if isinstance(word, Reference):
            word = word.at_home()
            start = self._addresses[word.base] if isinstance(word.base, Buffer) else self.resolve(word.base)
            return start + word.offset * word.dtype.itemsize
        return word if isinstance(word, Affine) else Affine({}, as_word(word))

    def loops(self, section: str = "main") -> Iterator[Loop]:
        return (loop for phase in self.sections[section] if not isinstance(phase, PythonCall) for loop in phase)

    def calls(self, section: str = "main") -> Iterator[tuple[Loop, Call]]:
        return ((loop, call) for loop in self.loops(section) for call in loop.calls)

    def segments(self, section: str = "main") -> list[Segment | PythonCall]:
        """A section's kernels are compiled when it first runs."""
        if section not in self._segments:
            segments: list[Segment | PythonCall] = []
            for is_python, group in itertools.groupby(self.sections[section], lambda p: isinstance(p, PythonCall)):
                phases: list[Any] = list(group)
                segments += phases if is_python else [Segment(phases, self.plan, self.resolve)]
            self._segments[section] = segments or [Segment([], self.plan, self.resolve)]
        return self._segments[section]

    def only_segment(self, section: str = "main") -> Segment:
        """If it `is_compiled`."""
        (segment,) = self.segments(section)
        assert isinstance(segment, Segment)
        return segment

    def caller(self, names: Sequence[str], section: str = "main") -> Callable[..., None]:
        """A faster `run` of one step, if it `is_compiled`: a function of the workspace, the batch and these inputs."""
        segment = self.only_segment(section)
        derived = list(self.plan.derived.values())
        # Among (0, the workspace, the batch, the inputs, the derived ones), it picks those that the runner takes.
        places = {name: place for place, name in enumerate([*names, *self.plan.derived], 3)}
        arrange = operator.itemgetter(1, 2, *(places.get(name, 0) for name in self.plan.inputs))
        if derived:
            return lambda *values: segment.launch([*arrange((0, *values, *[of(values[1]) for of in derived]))])
        return lambda *values: segment.launch([*arrange((0, *values))])

    def run(
        self,
        workspace: Workspace,
        batch: int,
        inputs: Mapping[str, int],
        section: str = "main",
        steps: int = 1,
        context: Any = None,
        ticks: Mapping[Segment, np.ndarray] | None = None,
    ) -> None:
        """Runs a section `steps` times. Inputs left out are 0. The caller keeps alive the arrays that they point to."""
        values = [workspace.reserve(self.workspace_size), batch]
        values += [inputs.get(name, 0) for name in self.plan.inputs]
        for place, of_batch in self._derived:
            values[place] = of_batch(batch)
        segments: list[Any] = self.segments(section)
        if self.is_compiled and steps == 1 and not ticks:  # the usual case, in half the time
            segments[0].launch(values)
            return
        at_once = 1 if len(segments) > 1 else steps
        for step in range(0, steps, at_once):
            for segment in segments:
                if isinstance(segment, PythonCall):
                    variables = {FIRST_SAMPLE: step * batch, **dict(enumerate(values, WORKSPACE))}
                    arrays = [self._array(tensor, batch, variables) for tensor in segment.tensors]
                    segment.function(context, step, *arrays)
                else:
                    segment.launch(values, (step, at_once, address(ticks[segment]) if ticks else 0))

    def _array(self, tensor: Tensor, batch: int, variables: Mapping[int, int]) -> np.ndarray:
        start = self.resolve(tensor.data)
        place = start.constant + sum(factor * variables[name] for name, factor in start.terms.items())
        shape = (batch, *tensor.shape) if tensor.is_batch else tensor.shape
        memory = (ctypes.c_char * (math.prod(shape) * tensor.data.dtype.itemsize)).from_address(place)
        return np.ndarray(shape, tensor.data.dtype, memoryview(memory))
