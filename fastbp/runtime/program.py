"""A finished plan, placed in memory and ready to run."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastbp.runtime import layout
from fastbp.runtime.plan import Plan, PythonCall
from fastbp.runtime.pool import as_word
from fastbp.runtime.segment import Segment
from fastbp.runtime.symbols import Affine, Buffer, Reference, Tensor, address
from fastbp.runtime.workspace import Workspace


class Program:
    """A plan that can run. It holds no state of a run, so threads may share it, each with its own workspace."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._homes = layout.bypass_deliveries(plan)
        self._addresses, self.workspace_size = layout.place(plan, self._homes)
        self._sections: dict[str, list[Segment | PythonCall]] = {}

    def _resolve(self, word: Any) -> Affine:
        if isinstance(word, Reference):
            base = self._homes.get(word.base, word.base) if isinstance(word.base, Buffer) else word.base
            start = self._addresses[base] if isinstance(base, Buffer) else self._resolve(base)
            return start + word.offset * word.dtype.itemsize
        return word if isinstance(word, Affine) else Affine({}, as_word(word))

    def segments(self, section: str = "main") -> list[Segment | PythonCall]:
        """A section's kernels are compiled when it first runs."""
        if section not in self._sections:
            phases: list[Any] = [phase for phase in self.plan.sections[section] if phase]
            segments: list[Segment | PythonCall] = []
            for in_python, group in itertools.groupby(phases, lambda phase: isinstance(phase, PythonCall)):
                run = list(group)
                segments += run if in_python else [Segment(run, self.plan, self._resolve)]
            self._sections[section] = segments or [Segment([], self.plan, self._resolve)]
        return self._sections[section]

    def view(self, workspace: Workspace, tensor: Tensor) -> np.ndarray:
        """A tensor that a Python call was given."""
        start, dtype = self._resolve(tensor.data).constant, tensor.data.dtype
        return np.ndarray((self.plan.batch, *tensor.shape), dtype, workspace.memory, start)

    @property
    def is_compiled(self) -> bool:
        """Whether it never leaves compiled code."""
        return not any(isinstance(phase, PythonCall) for section in self.plan.sections.values() for phase in section)

    def only_segment(self, section: str = "main") -> Segment:
        """If it `is_compiled`."""
        (segment,) = self.segments(section)
        assert isinstance(segment, Segment)
        return segment

    def caller(self, names: Sequence[str], section: str = "main") -> Callable[..., None]:
        """A faster `run` of one step, if it `is_compiled`: a function of the workspace's address and these inputs."""
        # Among (0, the workspace, the inputs), it picks the plan's inputs. A spare 0 makes that always a tuple.
        places = {name: place for place, name in enumerate(names, 2)}
        arrange = operator.itemgetter(1, *(places.get(name, 0) for name in self.plan.inputs), 0)
        segment = self.only_segment(section)
        return lambda *values: segment.launch([*arrange((0, *values))])

    def run(
        self,
        workspace: Workspace,
        inputs: Mapping[str, int],
        section: str = "main",
        steps: int = 1,
        context: Any = None,
        ticks: Mapping[Segment, np.ndarray] | None = None,
    ) -> None:
        """Runs a section `steps` times. Inputs left out are 0. The caller keeps alive the arrays that they point to."""
        values = [workspace.reserve(self.workspace_size), *[inputs.get(name, 0) for name in self.plan.inputs]]
        segments = self.segments(section)
        at_once = 1 if len(segments) > 1 else steps
        for step in range(0, steps, at_once):
            for segment in segments:
                if isinstance(segment, PythonCall):
                    segment.function(context, step, *(self.view(workspace, tensor) for tensor in segment.tensors))
                else:
                    segment.launch(values, (step, at_once, address(ticks[segment]) if ticks else 0))
