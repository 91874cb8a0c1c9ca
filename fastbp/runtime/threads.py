"""How many threads to use, and the one gate to Numba's thread pool."""

import array
import ctypes
import math
import os
import struct
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.np.ufunc import parallel as pool_setup

from fastbp.checks import whole_number
from fastbp.runtime.compiler import entry_address, flatten

MAX_THREADS = 1024
CGROUPS = Path("/sys/fs/cgroup")

_chosen: int | None = None
# Held while the pool works. Numba's pools abort or oversubscribe if two threads launch at once, so the second
# one computes the same parts by itself.
_pool = threading.Lock()


def _quota() -> float:
    """The CPUs that a container may use, under cgroups v2 or v1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((CGROUPS / file).exists() for file in files):
            quota, period = " ".join((CGROUPS / file).read_text() for file in files).split()
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else math.inf
    return math.inf


@cache
def _default() -> int:
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    limits = [numba.config.NUMBA_NUM_THREADS, numba.config.NUMBA_DEFAULT_NUM_THREADS, _quota(), MAX_THREADS]
    return max(1, int(min(*limits, int(openmp) if openmp.isdigit() else math.inf)))


def get_num_threads() -> int:
    """The number of parts into which work is split. By default, the CPUs that this process may use."""
    return _chosen or _default()


def set_num_threads(threads: int) -> None:
    """Sets the number of threads for the whole process."""
    global _chosen
    _chosen = whole_number(threads, "threads", most=MAX_THREADS)


@cache
def _start_pool() -> None:
    """Starts Numba's pool without its two side effects."""
    # Numba would make a multiprocessing lock here, which fixes the start method and can leak a semaphore.
    pool_setup._backend_init_process_lock = pool_setup._backend_init_process_lock or threading.RLock()
    # It sets OpenMP's thread count, which is also PyTorch's, for whichever thread starts it.
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()


def _leave_pool_behind() -> None:
    """The pool's threads do not survive a fork, and OpenMP kills or hangs a child that calls on them."""
    global _pool
    _pool = threading.Lock()
    _pool.acquire()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_pool_behind)


def as_word(value: Any) -> int:
    """The 64 bits that stand for a number or an array in a kernel's arguments."""
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return struct.unpack("q", struct.pack("d", value))[0] if isinstance(value, float) else int(value)


@cache
def _entry(function: Callable[..., None], description: tuple[Any, ...], parallel: bool) -> Any:
    if parallel:
        _start_pool()
    # Either way the GIL is free during the work: a parallel loop releases it itself, and ctypes does otherwise.
    prototype = ctypes.PYFUNCTYPE if parallel else ctypes.CFUNCTYPE
    return prototype(None, ctypes.c_void_p)(entry_address(function, description, parallel))


def launch_words(function: Callable[..., None], description: tuple[Any, ...], words: array.array, parts: int) -> None:
    if parts > 1 and _pool.acquire(blocking=False):
        try:
            _entry(function, description, True)(words.buffer_info()[0])
        finally:
            _pool.release()
    else:
        _entry(function, description, False)(words.buffer_info()[0])


def launch(function: Callable[..., None], *arguments: Any, parts: int) -> None:
    """Calls an `@njit(parallel=True)` kernel with these arguments and then `parts`."""
    leaves: list[Any] = []
    description = flatten((*arguments, parts), leaves)
    launch_words(function, description, array.array("q", map(as_word, leaves)), parts)
