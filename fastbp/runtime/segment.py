"""Phases as the runner's tables, and one launch of them."""

import array
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastbp.runtime import runner
from fastbp.runtime.compiler import entry_address, flatten
from fastbp.runtime.jobs import MAX_WORDS
from fastbp.runtime.loops import Loop
from fastbp.runtime.plan import Plan
from fastbp.runtime.pool import Launcher, as_word
from fastbp.runtime.symbols import BATCH, Affine, coefficient
from fastbp.runtime.trading import checkpoint_of
from fastbp.runtime.waiting import YIELD_ADDRESS

INDEX = np.dtype(np.int64)
NO_WORDS = np.empty(0, INDEX)
TERM_WIDTH = len(runner.TermRow._fields)


@cache
def _launcher(parts: int) -> Launcher:
    return Launcher(runner.run_workers, parts, NO_WORDS)


class Stopped(Exception):
    """A kernel reported a fault, and the phases after it did not run."""

    def __init__(self, meaning: str, step: int, kind: type[Exception] = FloatingPointError) -> None:
        super().__init__(meaning)
        self.step = step
        self.kind = kind  # of the error that the user gets


def _tables(phases: list[list[Loop]], parts: int, resolve: Callable[[Any], Affine]) -> list[np.ndarray]:
    """The phases, checkpoints, loops, calls, terms and words of `runner.Tables`."""
    loops, calls, terms, words = list[int](), list[int](), list[int](), list[int]()
    call_count = 0
    for loop in itertools.chain(*phases):
        items = resolve(loop.items)
        turns = items.constant, coefficient(items, BATCH), loop.grain, loop.chunk
        loops += runner.LoopRow(*turns, loop.parts.start, len(loop.parts), call_count, call_count + len(loop.calls))
        call_count += len(loop.calls)
        for call in loop.calls:
            assert len(call.words) <= MAX_WORDS
            first_word, first_term = len(words), len(terms) // TERM_WIDTH
            for index, word in enumerate(call.words):
                if type(word) is int:  # most are, and need no resolving
                    words.append(word)
                    continue
                value = resolve(word)
                words.append(value.constant)
                for name, factor in value.terms.items():
                    terms += runner.TermRow(index, name, factor) if factor else ()
            entry = entry_address(call.kernel, call.description)
            item_flops = round(call.flops / max(1, loop.most_items))
            calls += runner.CallRow(entry, first_word, len(words), first_term, len(terms) // TERM_WIDTH, item_flops)
    starts = list(itertools.accumulate(map(len, phases), initial=0))
    checkpoints = [checkpoint_of(phase, parts) for phase in phases]
    return [np.array(table, INDEX) for table in (starts, checkpoints, loops, calls, terms, words)]


class Segment:
    """Phases that run in one launch."""

    def __init__(self, phases: list[list[Loop]], plan: Plan, resolve: Callable[[Any], Affine]) -> None:
        self.calls = [call for phase in phases for loop in phase for call in loop.calls]
        self._faults, self._arrays = plan.faults, _tables(phases, plan.parts, resolve)
        self._run_workers = _launcher(plan.parts)
        counts = len(phases), len(self.calls), 2 + len(plan.inputs)
        tables = runner.Tables(*counts, *self._arrays, YIELD_ADDRESS)  # type: ignore[call-arg]
        leaves: list[Any] = [*self._run_workers.words[: runner.RUN]]
        description = flatten((runner.Run(NO_WORDS, plan.parts, 0, 0, 0, 1, NO_WORDS), tables), leaves)
        self._frame = array.array("q", [0]) * (runner.CLAIMS + plan.parts * runner.LINE)
        self._frame[: len(leaves)] = array.array("q", map(as_word, leaves))
        self._frame[runner.WORK_ADDRESS], self._frame[runner.TICKS] = entry_address(runner.work, description), 0

    def launch(self, inputs: list[int], options: tuple[int, int, int] | None = None) -> None:
        """`inputs` start with the workspace and the batch size. `options` are the first step, steps and ticks."""
        frame = self._frame[:]
        frame.fromlist(inputs)
        frame[runner.RUN] = words = frame.buffer_info()[0]
        if options:
            frame[runner.FIRST_STEP], frame[runner.STEPS], frame[runner.TICKS] = options
        self._run_workers(words)
        if code := frame[runner.FAULT]:
            meaning, kind = self._faults[code - 1]
            raise Stopped(meaning, frame[runner.FAULT + 1], kind)
