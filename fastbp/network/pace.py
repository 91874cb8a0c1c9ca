"""How many steps run before compiled code returns to Python."""

import time
from collections.abc import Iterator
from typing import Any

from fastbp.data.rows import BLOCK_ELEMENTS
from fastbp.model.model import Model
from fastbp.network.engine import Engine

RUN_SECONDS = 0.05  # between returns to Python, which is when Ctrl-C and the progress bar get their turn


class Pace:
    """Cuts rows into runs of whole batches, each as long as fits `RUN_SECONDS`. The cuts change no result."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._timed: tuple[Any, float] = None, 0.0  # a kind of step, and how many of those go in a second

    def runs(
        self, model: Model, rows: int, batch: int, row_size: int, start: int = 0
    ) -> Iterator[tuple[int, int, int]]:
        """Yields (first row, batch size, steps). `row_size` is what a run must hold in memory for each row."""
        kind = self._engine.plan_key(model, batch), batch
        while rows - start >= batch:
            timely = self._timed[1] * RUN_SECONDS if self._timed[0] == kind else 1
            steps = max(1, int(min(timely, (rows - start) // batch, BLOCK_ELEMENTS / max(row_size, 1) / batch)))
            before = time.perf_counter()
            yield start, batch, steps
            self._timed = kind, steps / max(time.perf_counter() - before, 1e-6)
            start += batch * steps
        if start < rows:
            yield start, rows - start, 1
