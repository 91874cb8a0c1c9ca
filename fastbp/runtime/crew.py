"""fastbp's own threads, which leave the cores to others as soon as those want them.

A helper that waits for work offers its core to other threads, and soon sleeps. The caller does the work of any helper
that has not come, so a busy core never holds it up. Helpers live in compiled code, and never take the GIL.
"""

import array
import ctypes
import os
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastbp.runtime.compiler import entry_address, flatten, kernel
from fastbp.runtime.jobs import MAX_WORDS, do_share
from fastbp.runtime.threads import MAX_THREADS
from fastbp.runtime.waiting import THREAD_ID_ADDRESS, YIELD_ADDRESS, c_address, wait_a_moment
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.memory import address_of, local, pointer_at
from fastbp.simd.system import atomic_load, atomic_replace, atomic_swap, call_address

# Each helper has a *mailbox* of these words, in cache lines of its own. The first words are the arguments of `serve`.
STATE, WORDS, WORKERS, DONE, BELL, THREAD_ID = range(8, 14)
MAILBOX = 32
IDLE, OFFERED, WORKING, ASLEEP = range(4)
WAITS = 5000  # before an idle helper sleeps: about 2 ms, which outlasts the Python between two steps


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


# Python's C interface has threads and locks for every system, and none of them needs the GIL.
_allocate = _python_function("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_new_lock = _python_function("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _python_function("PyThread_release_lock", None, ctypes.c_void_p)
_start_thread = _python_function("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


class System(NamedTuple):
    """The addresses of the C functions that compiled code calls."""

    yield_core: Index
    acquire: Index
    release: Index
    thread_id: Index


SYSTEM = System(YIELD_ADDRESS, c_address(_acquire), c_address(_release), THREAD_ID_ADDRESS)
# Never freed, for helpers may still be reading it while Python shuts down.
MAILBOXES = -(-_allocate((MAX_THREADS + 1) * MAILBOX, 8) // 128) * 128
_words = (ctypes.c_int64 * (MAX_THREADS * MAILBOX)).from_address(MAILBOXES)
_arguments = array.array("q", (0, 0, MAILBOXES, *SYSTEM))  # of `direct`
_workers = 1  # the helpers that have been started, and the caller


@kernel
def serve(mailbox: Pointer, worker: int, system: System) -> None:
    """A helper's whole life."""
    mailbox[THREAD_ID] = call_address(system.thread_id)
    copy = local(MAX_WORDS, mailbox)
    waits = 0
    while worker:
        if atomic_load(mailbox + STATE) == OFFERED and atomic_replace(mailbox + STATE, OFFERED, WORKING):
            words, done = pointer_at(mailbox[WORDS], mailbox), pointer_at(mailbox[DONE], mailbox)
            do_share(words, worker, mailbox[WORKERS], done, copy)
            atomic_swap(mailbox + STATE, IDLE)
            waits = 0
        elif waits < WAITS:
            waits = wait_a_moment(waits, system.yield_core)
        elif atomic_replace(mailbox + STATE, IDLE, ASLEEP):
            call_address(system.acquire, mailbox[BELL], 1)
            waits = 0


@kernel
def direct(job: Pointer, workers: int, mailboxes: Pointer, system: System) -> None:
    """The caller's side: shares a parallel kernel among `workers`, and returns once all its parts are done."""
    done = local(1, job)
    done[0] = 0
    for worker in range(1, workers):
        mailbox = mailboxes + worker * MAILBOX
        mailbox[WORDS] = address_of(job)
        mailbox[WORKERS] = workers
        mailbox[DONE] = address_of(done)
        if atomic_swap(mailbox + STATE, OFFERED) == ASLEEP:
            call_address(system.release, mailbox[BELL])
    copy = local(MAX_WORDS, job)
    for worker in range(workers):
        if worker == 0 or atomic_replace(mailboxes + (worker * MAILBOX + STATE), OFFERED, IDLE):
            do_share(job, worker, workers, done, copy)
    waits = 0
    for worker in range(1, workers):
        while atomic_load(mailboxes + (worker * MAILBOX + STATE)) == WORKING:
            waits = wait_a_moment(waits, system.yield_core)


def _entry(function: Any, *examples: Any) -> int:
    return entry_address(function, flatten(examples, []))


@cache
def _director() -> Any:
    pointer = np.empty(0, np.int64)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_entry(direct, pointer, 0, pointer, SYSTEM))


def _hire(workers: int) -> None:
    """If the system refuses a thread, its mailbox stays unanswered, and the caller does its share."""
    global _workers
    entry = _entry(serve, np.empty(0, np.int64), 0, SYSTEM)
    while _workers < workers:
        worker, _workers = _workers, _workers + 1
        start = worker * MAILBOX
        arguments = [MAILBOXES + 8 * start, worker, *SYSTEM]
        _words[start : start + len(arguments)] = arguments
        _words[start + BELL] = bell = _new_lock()
        _acquire(bell, 1)
        _start_thread(entry, arguments[0])


def run(words: int, workers: int) -> None:
    """Runs the parallel kernel whose arguments are at this address. One thread at a time may call it."""
    if workers > _workers:
        _hire(workers)
    _arguments[0] = words
    _arguments[1] = workers
    _director()(_arguments.buffer_info()[0])


def thread_ids() -> set[int]:
    return {_words[worker * MAILBOX + THREAD_ID] for worker in range(1, _workers)}


def _dismiss() -> None:
    """Threads do not survive a fork."""
    global _workers
    ctypes.memset(MAILBOXES, 0, 8 * MAILBOX * _workers)
    _workers = 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_dismiss)
