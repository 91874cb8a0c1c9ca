"""The one gate to other threads, which is safe from any thread and in any process."""

import array
import ctypes
import os
import struct
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np

from fastbp.runtime import crew
from fastbp.runtime.compiler import entry_address, flatten
from fastbp.runtime.jobs import ENTRY, WORD_COUNT, Job
from fastbp.runtime.symbols import address
from fastbp.runtime.watch import Watch

# Held during a launch. A second thread would oversubscribe the cores, so it computes the same parts by itself.
_busy = threading.Lock()
_watch = Watch()


def _start_afresh() -> None:
    global _watch
    _watch = Watch()
    _busy.release()


if hasattr(os, "register_at_fork"):  # a fork ends OpenBLAS's threads, and could wait for ever on one that is at work
    os.register_at_fork(before=_busy.acquire, after_in_parent=_busy.release, after_in_child=_start_afresh)


def as_word(value: Any) -> int:
    """The 64 bits that stand for a number or an array in a kernel's arguments."""
    if isinstance(value, np.ndarray):
        return address(value)
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)


def serial(function: Callable[..., None], *examples: Any) -> tuple[Callable[[Any], None], array.array]:
    """A kernel, for arguments of the types of these examples, and their words. It runs without the GIL."""
    leaves: list[Any] = []
    entry = entry_address(function, flatten(examples, leaves))
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry), array.array("q", map(as_word, leaves))


class Launcher:
    """Calls an `@njit(parallel=True)` kernel in `parts`, on a `Job` and arguments of the types of these examples.

    On Numba's threads its `prange` shares out the parts. Other threads each call it, as a plain loop, on their own.
    """

    def __init__(self, function: Callable[..., None], parts: int, *examples: Any) -> None:
        arguments = Job(0, parts, parts, 0, 0, np.empty(0, np.int64)), *examples
        description = flatten(arguments, [])
        self.alone, self.words = serial(function, *arguments)
        self.words[ENTRY] = entry_address(function, description)
        self.words[WORD_COUNT] = len(self.words)
        self._workers = min(parts, numba.config.NUMBA_NUM_THREADS)
        self._parallel_entry = cache(partial(entry_address, function, description, parallel=True))

    def __call__(self, words: int) -> None:
        """`words` is the address of the arguments."""
        if self._workers == 1 or _busy.locked():
            return self.alone(words)
        with _busy:
            host = _watch.host()
            # Half as many threads will do, for PyTorch takes one for each core where a core can run two.
            if host and (threads := host.threads()) > 1 and 2 * threads >= self._workers:
                host.run(words, self._workers, threads, self._parallel_entry)
            else:
                crew.run(words, self._workers)
