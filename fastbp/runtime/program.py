"""A finished plan as the runner's tables, and the Python side of running it."""

import array
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from fastbp.runtime import layout, runner, threads
from fastbp.runtime.compiler import entry_address, flatten
from fastbp.runtime.plan import Call, Loop, Plan, PythonCall
from fastbp.runtime.symbols import SHARED, VARIABLES, WORKSPACE, Affine, Buffer, Reference, Tensor, null, variable

INDEX = np.dtype(np.int64)
LAUNCH = flatten((0, null(INDEX), 0, 0), [])


class Stopped(Exception):
    """A kernel reported a fault, and the phases after it did not run."""

    def __init__(self, meaning: str, step: int) -> None:
        super().__init__(meaning)
        self.step = step


class Workspace:
    """The memory that programs run in. It grows to the largest, and serves one run at a time."""

    def __init__(self) -> None:
        self.memory, self.address = np.empty(0, np.uint8), 0

    def reserve(self, size: int) -> None:
        if size > len(self.memory):
            self.memory = np.empty(0, np.uint8)  # the old block goes before the new one comes
            self.memory = layout.aligned_zeros(size, np.dtype(np.uint8))
            self.address = self.memory.ctypes.data


_this_thread = threading.local()


def thread_workspace() -> Workspace:
    """For programs that belong to no network."""
    if not hasattr(_this_thread, "workspace"):
        _this_thread.workspace = Workspace()
    return _this_thread.workspace


class Segment:
    """Phases that run in one launch."""

    def __init__(self, phases: list[list[Loop]], parts: int, resolve: Callable[[Any], Affine]) -> None:
        self.parts, self.calls = parts, [call for phase in phases for loop in phase for call in loop.calls]
        loops, calls, terms, words = [], [], [], []  # type: ignore[var-annotated]
        for loop in itertools.chain(*phases):
            sharing = loop.items, loop.grain, loop.chunk, loop.parts.start, len(loop.parts)
            loops.append(runner.LoopRow(*sharing, len(calls), len(calls) + len(loop.calls)))
            for call in loop.calls:
                assert len(call.words) <= runner.MAX_WORDS
                first_word, first_term = len(words), len(terms)
                for index, value in enumerate(map(resolve, call.words)):
                    words.append(value.constant)
                    terms += [runner.TermRow(index, name, factor) for name, factor in value.terms.items() if factor]
                address = entry_address(call.kernel, call.description)
                calls.append(runner.CallRow(address, first_word, len(words), first_term, len(terms)))
        starts = list(itertools.accumulate(map(len, phases), initial=0))
        self._arrays = [np.array(table, INDEX) for table in (starts, loops, calls, terms, words)]
        tables = runner.Tables(len(phases), len(calls), *self._arrays, runner.YIELD_ADDRESS)  # type: ignore[call-arg]
        leaves: list[Any] = []
        description = flatten((tables, runner.Run(0, 0, *[null(INDEX)] * 3), 0, 0), leaves)
        self._work = entry_address(runner.work, description)
        self._table_words = array.array("q", map(threads.as_word, leaves[: len(tables)]))
        self._shared = array.array("q", [0]) * (runner.CLAIMS + (parts + 1) * runner.LINE)

    def launcher(self, inputs: array.array, first_step: int, steps: int, ticks: int) -> Callable[[], tuple[int, int]]:
        """A function that runs the phases on what `inputs` then holds. It returns a fault's code and step, or zeros."""
        shared, cleared = self._shared[:], self._shared
        inputs[SHARED - WORKSPACE] = shared_address = shared.buffer_info()[0]
        words = self._table_words + array.array(
            "q", (first_step, steps, shared_address, ticks, inputs.buffer_info()[0])
        )
        arguments = array.array("q", (self._work, *words.buffer_info(), self.parts))

        def launch(_alive: object = (words, inputs)) -> tuple[int, int]:
            shared[:] = cleared
            threads.launch_words(runner.run_workers, LAUNCH, arguments, self.parts)
            return shared[runner.FAULT], shared[runner.FAULT + 1]

        return launch


class Program:
    """A plan that can run. It holds no state of a run, so threads may share it, each with its own workspace."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._offsets, self.workspace_size = layout.place(plan)
        self.slots = {name: index - WORKSPACE for name, index in plan.inputs.items()}
        self._no_inputs = array.array("q", [0]) * (VARIABLES - WORKSPACE)
        self._sections: dict[str, list[Segment | PythonCall]] = {}

    def _resolve(self, word: Any) -> Affine:
        if isinstance(word, Reference):
            base = word.base
            start = self._offsets[base] + variable(WORKSPACE) if isinstance(base, Buffer) else self._resolve(base)
            return start + word.offset * word.dtype.itemsize
        return word if isinstance(word, Affine) else Affine({}, threads.as_word(word))

    def segments(self, section: str = "main") -> list[Segment | PythonCall]:
        """A section's kernels are compiled when it first runs."""
        if section not in self._sections:
            phases: list[Any] = [phase for phase in self.plan.sections[section] if phase]
            segments: list[Segment | PythonCall] = []
            for in_python, group in itertools.groupby(phases, lambda phase: isinstance(phase, PythonCall)):
                run = list(group)
                segments += run if in_python else [Segment(run, self.plan.parts, self._resolve)]
            self._sections[section] = segments
        return self._sections[section]

    def calls(self, section: str = "main") -> Iterator[tuple[Loop, Call]]:
        for phase in self.plan.sections[section]:
            if not isinstance(phase, PythonCall):
                yield from ((loop, call) for loop in phase for call in loop.calls)

    def view(self, workspace: Workspace, tensor: Tensor) -> np.ndarray:
        """A tensor that is persistent, or that a Python call was given."""
        start, dtype = self._resolve(tensor.data).constant, tensor.data.dtype
        return np.ndarray((self.plan.batch, *tensor.shape), dtype, workspace.memory, start)

    def variables(self, workspace: Workspace, inputs: Mapping[str, int]) -> array.array:
        workspace.reserve(self.workspace_size)
        values = self._no_inputs[:]
        values[0] = workspace.address
        for name, slot in self.slots.items():
            values[slot] = inputs.get(name, 0)
        return values

    def run(
        self,
        workspace: Workspace,
        inputs: Mapping[str, int],
        section: str = "main",
        steps: int = 1,
        context: Any = None,
        ticks: Mapping[Segment, np.ndarray] | None = None,
    ) -> None:
        """Runs a section `steps` times. `inputs` holds numbers and addresses, whose arrays the caller keeps alive."""
        values, segments = self.variables(workspace, inputs), self.segments(section)
        at_once = steps if len(segments) == 1 else 1
        for step in range(0, steps, at_once):
            for segment in segments:
                if isinstance(segment, PythonCall):
                    segment.function(context, step, *(self.view(workspace, tensor) for tensor in segment.tensors))
                    continue
                code, faulty_step = segment.launcher(
                    values, step, at_once, ticks[segment].ctypes.data if ticks else 0
                )()
                if code:
                    raise Stopped(self.plan.faults[code - 1], faulty_step)


class Recent:
    """The last few values that were built, so that ever new batch sizes do not fill the memory."""

    def __init__(self, limit: int = 8) -> None:
        self._limit, self._values = limit, OrderedDict[Hashable, Any]()

    def get(self, key: Hashable, build: Callable[[], Any]) -> Any:
        if (value := self._values.pop(key, None)) is None:
            value = build()
        self._values[key] = value
        if len(self._values) > self._limit:
            self._values.popitem(last=False)
        return value
