"""Other libraries' thread pools, on which fastbp can run as a guest.

After each job, the threads of OpenBLAS and of GNU OpenMP hold their cores for up to a tenth of a second. Any others
would have to wait behind them, so the fastest way to those cores is through the pool itself.
"""

import array
import ctypes
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numba
import numpy as np
from numba import njit, prange
from numba.np.ufunc import parallel as numba_pool
from threadpoolctl import ThreadpoolController

from fastbp.runtime.compiler import OPTIONS, entry_address, flatten, kernel
from fastbp.runtime.jobs import MAX_WORDS, do_share
from fastbp.runtime.libraries import function_address
from fastbp.runtime.symbols import address
from fastbp.runtime.threads import MAX_THREADS
from fastbp.runtime.waiting import THREAD_ID_ADDRESS, c_address
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.memory import local, pointer_at
from fastbp.simd.system import atomic_swap, call_address

# A *board* has a cache line for the job, one for what the threads report, and then one for each thread.
LINE = 16
WORDS, WORKERS, LAUNCH = range(3)
DONE, WAS_USED = range(LINE, LINE + 2)
CLAIM, THREAD_ID = range(2 * LINE, 2 * LINE + 2)
INT_BITS = 2**31 - 1  # of a word, that a C int fills
FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux keeps for a process


class Host(Protocol):
    name: Hashable  # the same for two objects that stand for one pool
    spin_seconds: float  # the longest that its threads run on after a job
    is_shared: bool  # by all threads of the process, whose jobs then wait for one another

    def threads(self) -> int:
        """How many the calling thread can have, itself included."""

    def thread_ids(self) -> set[int]:
        """Asks them who they are, which wakes them."""

    def was_used(self) -> bool:
        """Whether others are known to have computed on it, between fastbp's jobs, since this was last asked."""

    def run(self, words: int, workers: int, threads: int, parallel_entry: Callable[[], int]) -> None:
        """Runs the parallel kernel whose arguments are at this address, on all its `threads`."""


class _Functions(NamedTuple):
    """The addresses of the C functions that `visit` calls."""

    thread_number: Index  # or 0, if the host passes each thread its own
    thread_id: Index
    test_flags: Index
    clear_flags: Index


@kernel
def visit(board: Pointer, number: int, functions: _Functions) -> None:
    """On one of a host's threads: does its own share of the job, and then any that no other thread has claimed."""
    if functions.thread_number:
        number = call_address(functions.thread_number) & INT_BITS
    board[THREAD_ID + number * LINE] = call_address(functions.thread_id)
    # Nearly any arithmetic raises a thread's floating-point flags, which the last visit left cleared.
    if number == 1 and call_address(functions.test_flags, INT_BITS) & INT_BITS:
        board[WAS_USED] = 1
    copy, workers = local(MAX_WORDS, board), board[WORKERS]
    for turn in range(workers if number < workers else 0):
        worker = (number + turn) % workers
        if atomic_swap(board + (CLAIM + worker * LINE), board[LAUNCH]) != board[LAUNCH]:
            do_share(pointer_at(board[WORDS], board), worker, workers, board + DONE, copy)
    if number == 1:
        call_address(functions.clear_flags, INT_BITS)


class _Library:
    """A pool that has a C function to call `visit` on each of its threads."""

    def __init__(self, library: Any, count_threads: Callable[[], int], number_address: int = 0) -> None:
        self._count_threads = count_threads
        self.name: Hashable = library.filepath
        self._board = np.zeros((2 + MAX_THREADS) * LINE, np.int64)
        self._words = self._board.data
        c = ctypes.CDLL(None)
        functions = _Functions(number_address, THREAD_ID_ADDRESS, c_address(c.fetestexcept), c_address(c.feclearexcept))
        self._arguments = np.array([(address(self._board), number, *functions) for number in range(MAX_THREADS)])
        self._arguments_address, self._stride = address(self._arguments), self._arguments.strides[0]
        self._entry = entry_address(visit, flatten((self._board, 0, functions), []))

    def _visit_all(self, threads: int) -> None:
        raise NotImplementedError

    def threads(self) -> int:
        return self._count_threads()

    def thread_ids(self) -> set[int]:
        self.run(0, 0, self.threads())
        return set(self._board[THREAD_ID::LINE].tolist())

    def was_used(self) -> bool:
        answer, self._words[WAS_USED] = self._words[WAS_USED], 0
        return bool(answer)

    def run(self, words: int, workers: int, threads: int, parallel_entry: object = None) -> None:
        board = self._words
        board[WORDS] = words
        board[WORKERS] = min(workers, threads)
        board[LAUNCH] += 1
        board[DONE] = 0
        self._visit_all(min(threads, MAX_THREADS))


class _OpenBlas(_Library):
    spin_seconds = 0.2
    is_shared = True

    def __init__(self, library: Any, gotoblas_pthread: int) -> None:
        super().__init__(library, library.get_num_threads)
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
        self._call = signature(gotoblas_pthread)

    def _visit_all(self, threads: int) -> None:
        self._call(threads, self._entry, self._arguments_address, self._stride)


class _OpenMp(_Library):
    """It always takes the whole team, for OpenMP ends the threads that a job leaves out."""

    spin_seconds = 0.04
    is_shared = False

    def __init__(self, library: Any) -> None:
        super().__init__(library, library.dynlib.omp_get_max_threads, c_address(library.dynlib.omp_get_thread_num))
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        self._call = signature(("GOMP_parallel", library.dynlib))
        self._owner = threading.get_ident()
        self.name = library.filepath, self._owner

    def threads(self) -> int:
        return self._count_threads() if threading.get_ident() == self._owner else 1  # each thread has its own team

    def _visit_all(self, threads: int) -> None:
        self._call(self._entry, self._arguments_address, threads, 0)


@njit(parallel=True, nogil=True, **OPTIONS)
def note_thread_ids(ids: Pointer, threads: int, id_address: Index) -> None:
    for thread in prange(threads):
        ids[thread] = call_address(id_address)


class _Numba:
    """The team of Numba's `omp` layer, on which a kernel's own `prange` shares out its parts."""

    spin_seconds = _OpenMp.spin_seconds
    is_shared = False

    def __init__(self) -> None:
        self._owner = threading.get_ident()
        self.name: Hashable = "numba", self._owner
        self._callable = cache(ctypes.PYFUNCTYPE(None, ctypes.c_void_p))  # a parallel loop releases the GIL itself

    def threads(self) -> int:
        if threading.get_ident() != self._owner:
            return 1
        team_size = getattr(sys.modules.get("torch"), "get_num_threads", numba_pool._get_num_threads)
        return min(team_size(), numba.config.NUMBA_NUM_THREADS)

    def thread_ids(self) -> set[int]:
        ids = np.zeros(self.threads(), np.int64)
        entry = entry_address(note_thread_ids, flatten((ids, 0, 0), []), parallel=True)
        words = array.array("q", (address(ids), len(ids), THREAD_ID_ADDRESS))
        self.run(words.buffer_info()[0], len(ids), len(ids), lambda: entry)
        return set(ids.tolist())

    def was_used(self) -> bool:
        return False

    def run(self, words: int, workers: int, threads: int, parallel_entry: Callable[[], int]) -> None:
        function = self._callable(parallel_entry())
        usual = numba_pool._get_num_threads()
        if threads == usual:
            return function(words)
        try:
            numba_pool._set_num_threads(threads)
            function(words)
        finally:
            numba_pool._set_num_threads(usual)


def _was_forked() -> bool:
    status = Path("/proc/self/stat").read_bytes()
    return bool(int(status.rpartition(b")")[2].split()[6]) & FORKED_WITHOUT_EXEC)


def present() -> Iterator[Host]:
    """The pools that are loaded in this process, on Linux."""
    has_openmp = not _was_forked()  # its threads do not survive a fork, and it hangs a child that calls on them
    knows_numba = all(hasattr(numba_pool, name) for name in ("_is_initialized", "_get_num_threads", "_set_num_threads"))
    if has_openmp and knows_numba and numba_pool._is_initialized and numba.threading_layer() == "omp":
        yield _Numba()
    # OpenMP's come first, since their threads are the sooner back asleep.
    for library in sorted(ThreadpoolController().lib_controllers, key=lambda library: library.user_api != "openmp"):
        if has_openmp and library.user_api == "openmp" and hasattr(library.dynlib, "GOMP_parallel"):
            yield _OpenMp(library)
        is_openblas = library.internal_api == "openblas" and library.threading_layer == "pthreads"
        if is_openblas and (entry := function_address(library.filepath, "gotoblas_pthread")):  # NumPy's hides it
            yield _OpenBlas(library, entry)
