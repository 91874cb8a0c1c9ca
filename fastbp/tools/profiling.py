"""Where the time of a training step goes, kernel by kernel, beside this machine's limits."""

import copy
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from fastbp.kernels import copying, limits
from fastbp.runtime.loops import Call, Loop
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Program
from fastbp.runtime.segment import Segment
from fastbp.runtime.sizing import Sizing
from fastbp.runtime.symbols import Affine, Buffer, Reference
from fastbp.runtime.workspace import Workspace
from fastbp.simd.cpu import CPU
from fastbp.simd.values import TileShape
from fastbp.support.checks import real_number
from fastbp.training.datasets import Examples
from fastbp.training.steps import Steps
from fastbp.training.trainer import Trainer


@dataclass(frozen=True)
class Entry:
    """All calls of one kernel for one pass of one layer."""

    layer: str
    phase: str
    algorithm: str
    kernels: tuple[str, ...]  # the kernel, and those fused into it
    seconds: float  # a step, as the mean over the threads
    flops: float  # really executed, so fewer than the direct count under Winograd
    bytes: float  # read and written, from cache or memory; estimated from the sizes of its buffers


@dataclass(frozen=True)
class Profile:
    entries: list[Entry]
    seconds: float  # a whole step
    peak_flops: float  # a second, on as many threads
    memory_bandwidth: float  # bytes a second; data in cache moves faster

    def __str__(self) -> str:
        lines = [("layer", "pass", "algorithm", "kernel", "ms", "share", "rate", "of limit")]
        for entry in self.entries:
            amount, unit, limit = entry.bytes, "GB/s", self.memory_bandwidth
            if entry.flops:
                amount, unit, limit = entry.flops, "GFLOP/s", self.peak_flops
            rate = amount / max(entry.seconds, 1e-12)
            speed = (f"{rate / 1e9:.0f} {unit}", f"{rate / limit:.0%}") if amount else ("", "")
            names = entry.layer, entry.phase, entry.algorithm, "+".join(entry.kernels)
            lines.append((*names, *self._time(entry.seconds), *speed))
        rest = self.seconds - sum(entry.seconds for entry in self.entries)
        lines += [
            ("waiting and Python", "", "", "", *self._time(rest), "", ""),
            ("step", "", "", "", *self._time(self.seconds), "", ""),
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = [
            "  ".join(f"{cell:{'<>'[i > 3]}{widths[i]}}" for i, cell in enumerate(line)).rstrip() for line in lines
        ]
        machine = f"{self.peak_flops / 1e9:.0f} GFLOP/s, {self.memory_bandwidth / 1e9:.0f} GB/s from memory"
        return "\n".join([*table, f"limits of this machine ({CPU.name}): {machine}"])

    __repr__ = __str__

    def _time(self, seconds: float) -> tuple[str, str]:
        return f"{seconds * 1e3:.3f}", f"{seconds / self.seconds:.1%}"


def _best_seconds(plan: Plan) -> float:
    program, workspace, times = Program(plan), Workspace(), []
    program.run(workspace, 1, {})
    for _ in range(5):
        start = time.perf_counter()
        program.run(workspace, 1, {})
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def _limits(dtype: np.dtype, parts: int) -> tuple[float, float]:
    """Floating-point operations and bytes of memory a second."""
    tile, repeats, size = TileShape(*CPU.tiles[0], CPU.lanes(dtype)), 2_000_000, 2**27 // dtype.itemsize
    arithmetic, memory = (Plan(Sizing.exactly(1, parts), dtype) for _ in range(2))
    arithmetic.split(parts).call(limits.multiply_adds, tile, arithmetic.scratch(tile.rows * tile.width), repeats)
    block, source, target = memory.split(size, 64), np.ones(size, dtype), memory.buffer(size)
    block.call(copying.copy, Reference(source, dtype) + block.first, target + block.first, block.count)
    flops = 2 * parts * repeats * tile.rows * tile.width
    return flops / _best_seconds(arithmetic), 2 * source.nbytes / _best_seconds(memory)


def _bytes(plan: Plan, loop: Loop, call: Call) -> float:
    if call.moved:
        return call.moved * plan.dtype.itemsize
    buffers = {word.base for word in call.words if isinstance(word, Reference) and isinstance(word.base, Buffer)}
    return sum(buffer.size * (loop.most_items / loop.chunk if buffer.private else call.portion) for buffer in buffers)


def profile(trainer: Trainer, x: Any, y: Any = None, seconds: float = 0.5) -> Profile:
    """Times steps on the batch (x, y) for about this long. It works on a copy, so the trainer does not change."""
    (net, optimizer), seconds = copy.deepcopy((trainer.net, trainer.optimizer)), real_number(seconds, "seconds", 0)
    steps, optimizer.lr = Steps(net, trainer.training_steps.objective, optimizer), 0.0
    examples = Examples.checked(steps.net, steps.objective, x, y)
    steps.run(examples, 0, examples.size, 1)
    program = steps.prepared(examples, examples.size)[0].program
    plan, segments = program.plan, [segment for segment in program.segments() if isinstance(segment, Segment)]
    samples, walls, first_tick, start = [], list[float](), limits.read_clock(), time.perf_counter()
    while len(walls) < 3 or time.perf_counter() - start < seconds:
        ticks = {segment: np.zeros((plan.parts, len(segment.calls)), np.int64) for segment in segments}
        before = time.perf_counter()
        steps.run(examples, 0, examples.size, 1, ticks=ticks)
        walls.append(time.perf_counter() - before)
        samples.append(np.concatenate([counts.mean(axis=0) for counts in ticks.values()]))
    tick_seconds = (time.perf_counter() - start) / (limits.read_clock() - first_tick)
    totals: defaultdict[tuple, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for (loop, call), median in zip(program.calls(), np.median(samples, axis=0), strict=True):
        used = examples.size / plan.capacity if isinstance(loop.items, Affine) or call.flops else 1
        totals[*call.label, call.bodies] += median * tick_seconds, call.flops * used, _bytes(plan, loop, call) * used
    entries = [Entry(*key, *values.tolist()) for key, values in totals.items()]
    return Profile(entries, statistics.median(walls), *_limits(plan.dtype, plan.parts))
