"""Models the gain from more cores than this machine has: python -m race.cores [WORKLOAD ...] [--phases CORES]

One core runs every part of a plan, and a phase costs its slowest part plus a barrier. That ignores the memory which
real cores share, so the gains are upper bounds. The last figure is for eight cores of which four run at half speed:
the share of their total that a step gets.
"""

import argparse
import os
import statistics
import time
from collections import Counter

os.environ["NUMBA_NUM_THREADS"] = "1"

import numpy as np

from asv_benchmarks.cases import Job
from asv_benchmarks.workloads import WORKLOADS
from fastbp.kernels.limits import read_clock
from fastbp.runtime import trading
from fastbp.runtime.runner import items_of_part
from fastbp.training.datasets import Examples

CORES = 8, 16, 32, 64
BARRIER_SECONDS = 2e-6
TRADE_SECONDS = 20e-6  # to fill a cache again
ROUNDS, SECONDS = 4, 3  # at least


class Model:
    """A workload's plan for so many cores, with the least time that each part has taken in each call."""

    def __init__(self, workload, cores):
        job = Job("step", workload, threads=cores)
        self._steps = job.trainer().training_steps
        self._examples = Examples.checked(self._steps.net, self._steps.objective, *job.data())
        self._program = self._steps.prepared(self._examples, self._examples.size)[0].program
        self._segment = self._program.only_segment()
        self._seconds = np.full((self._program.plan.parts, len(self._segment.calls)), np.inf)

    def measure(self):
        ticks = np.zeros(self._seconds.shape, np.int64)
        for timed in (None, {self._segment: ticks}):  # the first run fills the caches
            first_tick, start = read_clock(), time.perf_counter()
            self._steps.run(self._examples, 0, self._examples.size, 1, ticks=timed)
        tick_seconds = (time.perf_counter() - start) / (read_clock() - first_tick)
        self._seconds = np.minimum(self._seconds, ticks * tick_seconds)

    def phases(self):
        """The calls of each, and their seconds, of (parts, calls)."""
        calls = [[call for loop in phase for call in loop.calls] for phase in self._program.sections["main"]]
        return zip(calls, np.split(self._seconds, np.cumsum([*map(len, calls)])[:-1], axis=1), strict=True)

    def step_seconds(self):
        barrier = BARRIER_SECONDS if self._program.plan.parts > 1 else 0
        return sum(seconds.sum(axis=1).max() + barrier for _, seconds in self.phases())

    def mixed_seconds(self):
        """With every other core at half speed."""
        total = 0
        for phase, (_, seconds) in zip(self._program.sections["main"], self.phases(), strict=True):
            checkpoint = trading.checkpoint_of(phase, len(seconds))
            parts = [self._calls_made(phase, part, own) for part, own in enumerate(seconds)]
            pairs = zip(parts[::2], parts[1::2], strict=True)
            total += BARRIER_SECONDS + max(pair_seconds(*pair, checkpoint) for pair in pairs)
        return total

    def _calls_made(self, phase, part, seconds):
        """The seconds and the operations of each call that a part makes, in order, as two running sums."""
        made, seconds = [(0, 0)], iter(seconds)
        for loop in phase:
            items = self._program.plan.at_batch(loop.items, self._examples.size)
            first, stop = items_of_part(items, loop.grain, part - loop.parts.start, len(loop.parts))
            per_item = [(next(seconds) / max(1, stop - first), call.flops / loop.most_items) for call in loop.calls]
            for start in range(first, stop, loop.chunk):
                made += list(np.multiply(per_item, min(loop.chunk, stop - start)))
        return np.cumsum(made, axis=0).T


def pair_seconds(fast, slow, checkpoint):
    """When a core and one of half its speed end a phase, under the rule of `trading.py`."""
    (fast_seconds, fast_work), (slow_seconds, slow_work) = fast, slow
    asked = np.searchsorted(slow_work, checkpoint) if checkpoint else len(slow_work)
    if asked < len(slow_work):
        answered = np.searchsorted(fast_seconds, 2 * slow_seconds[asked])
        if answered < len(fast_seconds) and fast_work[answered - 1] > trading.LEAD * slow_work[asked]:
            rests = slow_seconds[-1] - slow_seconds[asked], 2 * (fast_seconds[-1] - fast_seconds[answered])
            return fast_seconds[answered] + TRADE_SECONDS + max(rests)
    return max(fast_seconds[-1], 2 * slow_seconds[-1])


def measured(workload, core_counts):
    """The models take turns, for a machine's speed drifts."""
    models = [Model(workload, cores) for cores in core_counts]
    start, rounds = time.perf_counter(), 0
    while rounds < ROUNDS or time.perf_counter() - start < SECONDS:
        for model in models:
            model.measure()
        rounds += 1
    return models


def show_phases(workload, cores):
    """The phases in which parts wait longest, and what the slowest part does meanwhile."""
    waits = Counter()
    for calls, seconds in measured(workload, [cores])[0].phases():
        totals = seconds.sum(axis=1)
        longest = calls[seconds[totals.argmax()].argmax()]
        waits[longest.label.direction, longest.bodies[0]] += totals.max() - totals.sum() / cores
        waits["", "barriers"] += BARRIER_SECONDS
        waits["", "work"] += totals.sum() / cores
    for (direction, kernel), seconds in waits.most_common(8):
        print(f"{workload:12} {seconds * 1e3:8.3f} ms  {kernel} {direction}")


def show_gains(name, *figures):
    *gains, share = figures
    cells = (f"{gain:5.1f}x on {cores}" for gain, cores in zip(gains, CORES, strict=True))
    print(f"{name:12}", *cells, f"{share:5.0%} of mixed cores", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--phases", type=int, metavar="CORES", help="show where so many cores wait")
    options = parser.parse_args()
    gains = []
    for workload in options.workloads or [name for name, work in WORKLOADS.items() if len(work.input_shape) > 1]:
        if options.phases:
            show_phases(workload, options.phases)
            continue
        models = measured(workload, (1, *CORES))
        alone, *others = (model.step_seconds() for model in models)
        gains.append([*(alone / seconds for seconds in others), others[0] / 0.75 / models[1].mixed_seconds()])
        show_gains(workload, *gains[-1])
    if gains:
        show_gains("mean", *map(statistics.geometric_mean, zip(*gains, strict=True)))


if __name__ == "__main__":
    main()
