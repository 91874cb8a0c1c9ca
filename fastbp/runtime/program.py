"""A finished plan as the runner's tables, and the Python side of running it."""

import array
import ctypes
import itertools
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fastbp.runtime import layout, runner
from fastbp.runtime.compiler import entry_address, flatten
from fastbp.runtime.plan import Loop, Plan, PythonCall
from fastbp.runtime.pool import Launcher, as_word
from fastbp.runtime.symbols import Affine, Buffer, Reference, Tensor, address

INDEX = np.dtype(np.int64)
NO_WORDS, NO_MEMORY = np.empty(0, INDEX), np.empty(0, np.uint8)


def _work_as(frame: int, worker: int) -> None:
    """`runner.start_worker`, for a Python thread."""
    arguments = array.array("q", ctypes.string_at(frame, runner.ARGUMENTS * INDEX.itemsize))
    arguments[runner.WORKER] = worker
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(arguments[runner.WORK_ADDRESS])(arguments.buffer_info()[0])


_run_workers = Launcher(runner.run_workers, NO_WORDS, 0, help_out=_work_as)


class Stopped(Exception):
    """A kernel reported a fault, and the phases after it did not run."""

    def __init__(self, meaning: str, step: int) -> None:
        super().__init__(meaning)
        self.step = step


class Workspace:
    """The memory that programs run in. It grows to the largest, and serves one run at a time."""

    def __init__(self) -> None:
        self.memory, self.address, self.size = NO_MEMORY, 0, 0

    def reserve(self, size: int) -> int:
        """Returns the address of at least this many bytes."""
        if size > self.size:
            self.size, self.memory = 0, NO_MEMORY  # the old block goes before the new one comes
            self.memory = layout.aligned_zeros(size, np.dtype(np.uint8))
            self.address, self.size = address(self.memory), size
        return self.address


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.workspace = Workspace()  # for programs that belong to no network


this_thread = _ThisThread()


class Segment:
    """Phases that run in one launch."""

    def __init__(self, phases: list[list[Loop]], plan: Plan, resolve: Callable[[Any], Affine]) -> None:
        self.calls = [call for phase in phases for loop in phase for call in loop.calls]
        self._parts, self._faults = plan.parts, plan.faults
        loops, calls, terms, words = [], [], [], []  # type: ignore[var-annotated]
        for loop in itertools.chain(*phases):
            sharing = loop.items, loop.grain, loop.chunk, loop.parts.start, len(loop.parts)
            loops.append(runner.LoopRow(*sharing, len(calls), len(calls) + len(loop.calls)))
            for call in loop.calls:
                assert len(call.words) <= runner.MAX_WORDS
                first_word, first_term = len(words), len(terms)
                for index, word in enumerate(call.words):
                    if type(word) is not int:
                        value = resolve(word)
                        terms += [runner.TermRow(index, name, factor) for name, factor in value.terms.items() if factor]
                    words.append(word if type(word) is int else value.constant)
                entry = entry_address(call.kernel, call.description)
                calls.append(runner.CallRow(entry, first_word, len(words), first_term, len(terms)))
        starts = list(itertools.accumulate(map(len, phases), initial=0))
        rows = map(itertools.chain.from_iterable, (loops, calls, terms))
        self._arrays = [np.fromiter(table, INDEX) for table in (starts, *rows, words)]
        counts = len(phases), len(calls), 1 + len(plan.inputs)
        tables = runner.Tables(*counts, *self._arrays, runner.YIELD_ADDRESS)  # type: ignore[call-arg]
        leaves: list[Any] = []
        description = flatten((runner.Run(NO_WORDS, plan.parts, 0, 0, 0, 1, NO_WORDS), tables), leaves)
        self._frame = array.array("q", [0]) * (runner.CLAIMS + plan.parts * runner.LINE)
        self._frame[: len(leaves)] = array.array("q", map(as_word, leaves))
        self._frame[runner.WORK_ADDRESS], self._frame[runner.TICKS] = entry_address(runner.work, description), 0

    def launch(self, inputs: list[int], options: tuple[int, int, int] | None = None) -> None:
        """`inputs` start with the workspace's address. `options` are the first step, the steps and the ticks."""
        frame = self._frame[:]
        frame.fromlist(inputs)
        frame[0] = words = frame.buffer_info()[0]
        if options:
            frame[runner.FIRST_STEP], frame[runner.STEPS], frame[runner.TICKS] = options
        _run_workers(words, self._parts)
        if code := frame[runner.FAULT]:
            raise Stopped(self._faults[code - 1], frame[runner.FAULT + 1])


class Program:
    """A plan that can run. It holds no state of a run, so threads may share it, each with its own workspace."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._homes = layout.bypass_deliveries(plan)
        self._offsets, self.workspace_size = layout.place(plan, self._homes)
        self._sections: dict[str, list[Segment | PythonCall]] = {}

    def _resolve(self, word: Any) -> Affine:
        if isinstance(word, Reference):
            base = self._homes.get(word.base, word.base) if isinstance(word.base, Buffer) else word.base
            start = self._offsets[base] if isinstance(base, Buffer) else self._resolve(base)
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
