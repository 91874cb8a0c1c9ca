"""What a network needs to run: its model, memory, programs and lock."""

import os
import threading
import time
import weakref
from collections.abc import Iterator

from fastbp.data import BLOCK_ELEMENTS
from fastbp.model import Model
from fastbp.runtime import threads
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Recent, Workspace

PART_WORK = 200_000  # multiply-adds that repay one more thread
RUN_SECONDS = 0.1  # between returns to Python, which is when Ctrl-C and the progress bar get their turn
INFERENCE_ROWS, INFERENCE_ELEMENTS = 512, 2**23  # limits on a batch, and on its largest tensor


def parts_for(work: float, most: int | None = None) -> int:
    return max(1, min(most or threads.get_num_threads(), int(work // PART_WORK)))


class Engine:
    def __init__(self, model: Model, thread_count: int | None) -> None:
        self.model, self.threads = model, thread_count
        self.lock = threading.RLock()  # threads that share a network take turns
        self.workspace, self.programs = Workspace(), Recent(32)
        self.with_gradients: tuple[str, ...] | None = None  # the parameters that the last backward pass reached
        self.revision = 0  # counts changes of the weights
        largest = max(model.sizes())
        self.inference_rows = max(1, min(INFERENCE_ROWS, INFERENCE_ELEMENTS // largest))
        _engines.add(self)

    def parts(self, batch: float) -> int:
        return parts_for(batch * self.model.work, self.threads)

    def plan(self, batch: int) -> Plan:
        return Plan(batch, self.model.dtype, self.parts(batch))


class Pace:
    """Cuts rows into runs of whole batches, each as long as fits `RUN_SECONDS`. The cuts change no result."""

    def __init__(self) -> None:
        self._rows_per_second = 0.0

    def runs(self, rows: int, batch: int, row_size: int) -> Iterator[tuple[int, int, int]]:
        """Yields (first row, batch size, steps). `row_size` is what a run must hold in memory for each row."""
        start = 0
        while start < rows:
            size = min(batch, rows - start)
            wanted = min(rows - start, self._rows_per_second * RUN_SECONDS, BLOCK_ELEMENTS / max(row_size, 1))
            steps, before = max(1, int(wanted // size)), time.perf_counter()
            yield start, size, steps
            self._rows_per_second = size * steps / max(time.perf_counter() - before, 1e-6)
            start += size * steps


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _unlock_engines() -> None:
    """The threads that held these locks do not exist in a forked child."""
    for engine in _engines:
        engine.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_engines)
