"""A call of `fastbp.ops`, checked and planned once for each form of its arguments."""

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fastbp.engine import parts_for
from fastbp.ops.arrays import Shape, checked_output
from fastbp.runtime import threads
from fastbp.runtime.plan import Plan
from fastbp.runtime.pool import Launcher
from fastbp.runtime.program import Program
from fastbp.runtime.symbols import append_addresses
from fastbp.runtime.workspace import this_thread

ELEMENT_WORK = 8  # moving one number takes about as long as this many multiply-adds


@dataclass(frozen=True, slots=True)
class Run:
    launch: Callable[[list[int]], None]  # takes the addresses of a workspace if any, the inputs and the results
    workspace_size: int = 0


@dataclass(frozen=True, slots=True)
class Operation:
    run: Run | None  # None for an empty batch, whose results are zeros
    dtype: np.dtype
    shapes: Sequence[Shape]  # of the results
    works_in_place: bool = False  # the result may be an input itself

    def result(self, inputs: tuple[np.ndarray, ...], out: np.ndarray | None) -> np.ndarray:
        """The only result. Or the last, if arrays for the others follow the inputs."""
        if out is None:
            out = np.empty(self.shapes[-1], self.dtype)
        elif not self._can_write(checked_output(out, self.shapes[-1], self.dtype), inputs):
            out[...] = self.result(inputs, None)
            return out
        if run := self.run:
            pointers = [this_thread.workspace.reserve(run.workspace_size)] if run.workspace_size else []
            run.launch(append_addresses(pointers, inputs, out))
        else:
            out[...] = 0
        return out

    def results(self, inputs: tuple[np.ndarray, ...]) -> Any:
        others = [(np.empty if self.run else np.zeros)(shape, self.dtype) for shape in self.shapes[:-1]]
        return *others, self.result((*inputs, *others), None)

    def _can_write(self, out: np.ndarray, inputs: Sequence[np.ndarray]) -> bool:
        for source in inputs:
            if np.may_share_memory(out, source) and not (self.works_in_place and source is out):
                return False
        return out.flags.c_contiguous


def planned(trace: Callable[..., None], arrays: int, dtype: np.dtype, batch: int, work: int) -> Run | None:
    """Runs the plan that `trace(plan, *pointers)` makes. `work` is the multiply-adds of one sample."""
    if not batch:
        return None
    plan = Plan(batch, dtype, parts_for(batch * work))
    trace(plan, *(plan.external(str(index)) for index in range(arrays)))
    program = Program(plan)
    return Run(program.only_segment().launch, max(1, program.workspace_size))


def launched(
    kernel: Callable[..., None], dtypes: Sequence[np.dtype], *constants: Any, parts: int, room: int = 0
) -> Run:
    """Runs a parallel kernel on pointers of these types, the constants and `parts`.

    With `room`, the first pointer is to a workspace of that many bytes.
    """
    launcher = Launcher(kernel, *(np.empty(0, dtype) for dtype in dtypes), *constants, parts)
    pack, rest = struct.Struct(f"{len(dtypes)}q").pack, launcher.words[8 * len(dtypes) :]
    if parts == 1:
        alone = launcher.alone()
        return Run(lambda pointers: alone(pack(*pointers) + rest), room)
    return Run(lambda pointers: launcher(pack(*pointers) + rest, parts), room)


def _frozen(value: Any) -> Hashable:
    """Lists and arrays as tuples. What else cannot be hashed becomes text, which the checks then refuse."""
    if isinstance(value, np.ndarray):
        return _frozen(value.tolist())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else repr(value)


def remembered(prepare: Callable[..., Operation]) -> Callable[..., Operation]:
    """Keeps the operations that were prepared last."""
    cached = lru_cache(maxsize=64, typed=True)(prepare)
    threads.on_change.append(cached.cache_clear)

    def look_up(*form: Any) -> Operation:
        try:
            return cached(*form)
        except TypeError:
            return cached(*map(_frozen, form))

    return look_up
