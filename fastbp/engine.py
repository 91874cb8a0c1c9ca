"""What a network needs to run: its model, memory, programs and lock."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from fastbp.data import BLOCK_ELEMENTS
from fastbp.model import Model
from fastbp.runtime import threads
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Recent, Workspace

PART_WORK = 200_000  # multiply-adds that repay one more thread
WEIGHT_WORK = 4  # reading a weight takes as long as this many, however small the batch
RUN_SECONDS = 0.05  # between returns to Python, which is when Ctrl-C and the progress bar get their turn
FORK_PATIENCE = 2.0  # seconds
INFERENCE_ROWS, INFERENCE_ELEMENTS = 512, 2**23  # limits on a batch, and on its largest tensor


def parts_for(work: float, most: int | None = None) -> int:
    return max(1, min(most or threads.get_num_threads(), int(work // PART_WORK)))


class Engine:
    def __init__(self, model: Model, thread_count: int | None) -> None:
        self.model, self.threads = model, thread_count
        self.lock = threading.RLock()  # threads that share a network take turns
        self.workspace, self.programs = Workspace(), Recent(32)
        self.with_gradients: tuple[str, ...] | None = None  # the parameters that the last backward pass reached
        self.borrowed: dict[str, int] = {}  # inputs for every run: the addresses of arrays that lie outside the model
        self.revision = 0  # counts changes of the weights and running statistics
        self.tape_handover, self.gradient_handover = Handover("forward pass"), Handover("gradients")
        largest = max(model.sizes())
        self.inference_rows = max(1, min(INFERENCE_ROWS, INFERENCE_ELEMENTS // largest))
        _engines[id(self)] = self

    def parts(self, batch: float) -> int:
        return parts_for(max(batch * self.model.work, WEIGHT_WORK * self.model.weight_count), self.threads)

    def plan(self, batch: int, keeps_weights: bool = False) -> Plan:
        return Plan(batch, self.model.dtype, self.parts(batch), keeps_weights)

    def begin_step(self) -> None:
        """Before a training step overwrites the gradients and the weights."""
        self.revision += 1
        self.with_gradients = self.model.trainable
        if self.gradient_handover.owner:
            self.gradient_handover.replace()


class Handover:
    """Notices when a thread comes back for something that another thread has replaced in the meantime."""

    def __init__(self, what: str) -> None:
        self.owner: int | None = None  # the thread that left it, until anyone has made use of it
        self._what, self._displaced = what, set[int]()

    def replace(self) -> None:
        if self.owner:
            self._displaced.add(self.owner)
        self._displaced.discard(threading.get_ident())
        self.owner = None

    def leave(self) -> None:
        self.replace()
        self.owner = threading.get_ident()

    def check(self) -> None:
        if threading.get_ident() in self._displaced:
            self._displaced.discard(threading.get_ident())
            raise RuntimeError(
                f"another thread has replaced this thread's {self._what}: give each thread a network of its own, "
                "or hold one lock from forward to optimizer.step"
            )

    def collect(self) -> None:
        self.check()
        self.owner = None


class Pace:
    """Cuts rows into runs of whole batches, each as long as fits `RUN_SECONDS`. The cuts change no result."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._timed: tuple[Any, float] = None, 0.0  # a kind of step, and how many of those go in a second

    def runs(self, rows: int, batch: int, row_size: int) -> Iterator[tuple[int, int, int]]:
        """Yields (first row, batch size, steps). `row_size` is what a run must hold in memory for each row."""
        start, kind = 0, (batch, self._engine.parts(batch), self._engine.model.frozen)
        while rows - start >= batch:
            timely = self._timed[1] * RUN_SECONDS if self._timed[0] == kind else 1
            steps = max(1, int(min(timely, (rows - start) // batch, BLOCK_ELEMENTS / max(row_size, 1) / batch)))
            before = time.perf_counter()
            yield start, batch, steps
            self._timed = kind, steps / max(time.perf_counter() - before, 1e-6)
            start += batch * steps
        if start < rows:
            yield start, rows - start, 1


_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
_forking = threading.local()


def _living_engines() -> list[Engine]:
    return [engine for link in _engines.valuerefs() if (engine := link())]  # safe while other threads add more


def _before_fork() -> None:
    """Waits for steps in other threads, so that the child gets whole weights. One may be waiting for us, though."""
    _forking.locks = [engine.lock for engine in _living_engines() if engine.lock.acquire(timeout=FORK_PATIENCE)]


def _after_fork_in_parent() -> None:
    for lock in _forking.locks:
        lock.release()


def _after_fork_in_child() -> None:
    for engine in _living_engines():
        engine.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
