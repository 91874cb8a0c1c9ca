"""A call of `fastbp.ops`, checked and planned once for each form of its arguments."""

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fastbp.graph.values import Shape
from fastbp.ops.arrays import checked_output
from fastbp.runtime import threads
from fastbp.runtime.jobs import Job
from fastbp.runtime.pool import Launcher
from fastbp.runtime.symbols import append_addresses
from fastbp.runtime.workspace import this_thread


@dataclass(frozen=True, slots=True)
class Launch:
    start: Callable[[list[int]], None]  # takes a workspace and `words`, if it has one, then the inputs and results
    workspace_size: int = 0
    words: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Prepared:
    launch: Launch | None  # None for an empty batch, whose results are zeros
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
        if launch := self.launch:
            pointers = [this_thread.workspace.reserve(size), *launch.words] if (size := launch.workspace_size) else []
            launch.start(append_addresses(pointers, inputs, out))
        else:
            out[...] = 0
        return out

    def results(self, inputs: tuple[np.ndarray, ...]) -> Any:
        others = [(np.empty if self.launch else np.zeros)(shape, self.dtype) for shape in self.shapes[:-1]]
        return *others, self.result((*inputs, *others), None)

    def _can_write(self, out: np.ndarray, inputs: Sequence[np.ndarray]) -> bool:
        for source in inputs:
            if np.may_share_memory(out, source) and not (self.works_in_place and source is out):
                return False
        return out.flags.c_contiguous


def launched(
    kernel: Callable[..., None], dtypes: Sequence[np.dtype], *constants: Any, parts: int, room: int = 0
) -> Launch:
    """Runs a parallel kernel in `parts`, on pointers of these types and the constants.

    With `room`, the first pointer is to a workspace of that many bytes.
    """
    launcher = Launcher(kernel, parts, *(np.empty(0, dtype) for dtype in dtypes), *constants)
    job, rest = launcher.words[: len(Job._fields)], launcher.words[len(Job._fields) + len(dtypes) :]
    if parts == 1:  # bytes are the quickest to pass, which a call of a few microseconds notices
        alone, pack = launcher.alone, struct.Struct(f"{len(dtypes)}q").pack
        before, after = job.tobytes(), rest.tobytes()
        return Launch(lambda pointers: alone(before + pack(*pointers) + after), room)

    def launch(pointers: list[int]) -> None:
        words = job[:]
        words.fromlist(pointers)
        words += rest
        launcher(words.buffer_info()[0])

    return Launch(launch, room)


def _frozen(value: Any) -> Hashable:
    """Lists and arrays as tuples. What else cannot be hashed becomes text, which the checks then refuse."""
    if isinstance(value, np.ndarray):
        return _frozen(value.tolist())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, Hashable) else repr(value)


def remembered(prepare: Callable[..., Prepared]) -> Callable[..., Prepared]:
    """Keeps the operations that were prepared last."""
    cached = lru_cache(maxsize=64, typed=True)(prepare)
    threads.on_change.append(cached.cache_clear)

    def look_up(*form: Any) -> Prepared:
        try:
            return cached(*form)
        except TypeError:
            return cached(*map(_frozen, form))

    return look_up
