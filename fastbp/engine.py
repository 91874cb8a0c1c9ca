"""What a network needs to run: its model, memory, programs and lock."""

import os
import threading
import weakref

from fastbp.handover import Handover
from fastbp.model import Model
from fastbp.recent import Recent
from fastbp.runtime import threads
from fastbp.runtime.plan import Plan
from fastbp.runtime.workspace import Workspace

PART_WORK = 200_000  # multiply-adds that repay one more thread
FORK_PATIENCE = 2.0  # seconds
INFERENCE_ROWS, INFERENCE_ELEMENTS = 512, 2**23  # limits on a batch, and on its largest tensor


def parts_for(work: float, most: int | None = None) -> int:
    return max(1, min(most or threads.get_num_threads(), int(work // PART_WORK)))


class Engine:
    def __init__(self, model: Model, thread_count: int | None) -> None:
        self.model, self.threads = model, thread_count
        self.lock = threading.RLock()  # threads that share a network take turns
        self.workspace, self.programs = Workspace(), Recent(32)
        self.with_gradients: tuple[str, ...] | None = None  # the parameters whose gradients were last found, all finite
        self.revision = 0  # counts changes of the weights and running statistics
        self.tape_handover, self.gradient_handover = Handover("forward pass"), Handover("gradients")
        largest = max(model.sizes())
        self.inference_rows = max(1, min(INFERENCE_ROWS, INFERENCE_ELEMENTS // largest))
        _engines[id(self)] = self

    def parts(self, batch: int) -> int:
        return parts_for(self.model.work(batch), self.threads)

    def plan(self, batch: int) -> Plan:
        return Plan(batch, self.model.dtype, self.parts(batch))

    def gradient_names(self) -> tuple[str, ...]:
        if self.with_gradients is None:
            raise ValueError("there are no gradients yet: call forward and backward first")
        return self.with_gradients

    def begin_step(self) -> None:
        """Before a training step overwrites the gradients and the weights."""
        self.revision += 1
        self.with_gradients = None
        if self.gradient_handover.owner:
            self.gradient_handover.replace()

    def end_step(self) -> None:
        self.with_gradients = self.model.trainable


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
