"""The one gate to Numba's thread pool, which is safe from any thread and in any process."""

import array
import ctypes
import os
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.np.ufunc import parallel as numba_pool

from fastbp.runtime.compiler import entry_address, flatten
from fastbp.runtime.symbols import address
from fastbp.runtime.threads import available_cpus

FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux keeps for a process

Words = bytes | int  # a kernel's arguments, or their address


def _was_forked() -> bool:
    """For a child that imports fastbp only after the fork, when its parent may have run OpenMP for PyTorch."""
    status = Path("/proc/self/stat")
    if sys.platform != "linux" or not status.exists():
        return False
    return bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & FORKED_WITHOUT_EXEC)


# Held while the pool works. Numba's pools abort or oversubscribe if two threads launch at once, so the second
# one computes the same parts by itself.
_busy = threading.Lock()
# The pool's threads do not survive a fork, and OpenMP kills or hangs a child that calls on them.
_is_forked = _was_forked()


@cache
def _helpers() -> ThreadPoolExecutor:
    """Plain threads, which stand in for the pool in a forked child."""
    return ThreadPoolExecutor(max(1, len(available_cpus()) - 1), "fastbp")


def _leave_pool_behind() -> None:
    global _busy, _is_forked
    _busy, _is_forked = threading.Lock(), True
    _helpers.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_pool_behind)


@cache
def _start_pool() -> None:
    """Starts Numba's pool without its two side effects."""
    # Numba would make a multiprocessing lock here, which fixes the start method and can leak a semaphore.
    numba_pool._backend_init_process_lock = numba_pool._backend_init_process_lock or threading.RLock()
    # It sets OpenMP's thread count, which is also PyTorch's, for whichever thread starts it.
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()


def threading_layer() -> str:
    if _is_forked:
        return "Python threads, since this process was forked"
    _start_pool()
    return numba.threading_layer()


def as_word(value: Any) -> int:
    """The 64 bits that stand for a number or an array in a kernel's arguments."""
    if isinstance(value, np.ndarray):
        return address(value)
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)


class Launcher:
    """Calls an `@njit(parallel=True)` kernel on arguments of the types of these examples.

    The GIL is free during the work: a parallel loop releases it itself, and ctypes does otherwise. In a forked
    child it runs on one thread, while others run `help_out(words, part)` if there is that.
    """

    def __init__(self, function: Callable[..., None], *examples: Any, help_out: Any = None) -> None:
        leaves: list[Any] = []
        self._function, self._description = function, flatten(examples, leaves)
        self.words = array.array("q", [as_word(leaf) for leaf in leaves]).tobytes()
        self._help_out = help_out
        self._alone: Any = None
        self._pooled: Any = None

    def alone(self) -> Callable[[Words], None]:
        """The kernel, on the calling thread."""
        if not self._alone:  # not a cached_property, whose lock a fork can leave held under Python 3.11
            self._alone = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry_address(self._function, self._description))
        return self._alone

    def _on_pool(self, words: Words, parts: int) -> None:
        if not self._pooled:
            _start_pool()
            entry = entry_address(self._function, self._description, parallel=True)
            self._pooled = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(entry)
        if parts >= numba.config.NUMBA_NUM_THREADS:
            return self._pooled(words)
        # Threads without a part would still wake and spin, which uses up a container's quota.
        usual = numba_pool._get_num_threads()
        try:
            numba_pool._set_num_threads(min(parts, usual))
            self._pooled(words)
        finally:
            numba_pool._set_num_threads(usual)

    def __call__(self, words: Words, parts: int) -> None:
        if parts == 1 or not _busy.acquire(False):
            (self._alone or self.alone())(words)
            return
        try:
            if _is_forked:
                self._with_helpers(words, parts)
            else:
                self._on_pool(words, parts)
        finally:
            _busy.release()

    def _with_helpers(self, words: Words, parts: int) -> None:
        jobs = []
        try:
            for part in range(1, parts) if self._help_out else ():
                jobs.append(_helpers().submit(self._help_out, words, part))
        finally:  # a helper may have begun, so the run must go through, and outlive them all
            self.alone()(words)
            wait([job for job in jobs if not job.cancel()])
