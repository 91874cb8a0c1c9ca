"""A plan: the kernel calls that one job makes on one batch size, arranged in loops and phases.

A *loop* shares items (samples, rows, columns) among the parts, and each part makes the loop's calls on a chunk of
its items at a time. A *phase* is a list of loops, with no waiting between them. Consecutive calls that work sample
by sample join one loop, so a few samples go through many layers while they are in the core's cache.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastbp.runtime import symbols
from fastbp.runtime.compiler import flatten
from fastbp.runtime.runner import Fault
from fastbp.runtime.symbols import Affine, Buffer, Reference, Tensor, variable
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU

START, COUNT, SPAN, RESUMED, PART, STEP = map(variable, range(symbols.FRAME))
CALL_BYTES = 4096  # a call on less data than this is mostly overhead
MOST_UNROLLED = 32  # blocks of one sample, beyond which they get a loop of their own


class Label(NamedTuple):
    layer: str = ""
    phase: str = ""  # forward, input gradient, …
    algorithm: str = ""


@dataclass(eq=False)
class Call:
    kernel: Callable[..., None]
    description: tuple[Any, ...]  # the types of the arguments
    words: list[Any]
    label: Label
    flops: float  # over the whole loop
    moved: float  # numbers read and written over the whole loop, where its buffers do not tell
    portion: float
    bodies: tuple[str, ...]  # the kernel's name, and those of the kernels fused into it


@dataclass(eq=False)
class Loop:
    items: int
    chunk: int
    parts: range
    grain: int = 1
    chunk_limit: int = 0  # in a loop over samples, which later calls may join
    calls: list[Call] = field(default_factory=list)


@dataclass(eq=False)
class PythonCall:
    """A phase that leaves compiled code: `function(context, step, *arrays)`, on the whole batch of each tensor."""

    function: Callable[..., None]
    tensors: tuple[Tensor, ...]


class Delivery(NamedTuple):
    """A call that only copies a batch out of the workspace."""

    source: Reference
    target: Reference
    loop: Loop
    call: Call


Phase = list[Loop] | PythonCall


@dataclass(frozen=True)
class Block:
    """The items that a call is given in one turn of its loop: `count` rows from row `first` of sample `sample`."""

    plan: "Plan"
    loop: Loop
    first: Index
    count: Index
    capacity: int  # the largest `count`
    sample: Index = 0
    samples: int = 1  # how many, from `sample` on, the rows can reach
    per_sample: int = 1
    resumed: Index = RESUMED  # 0 in a part's first block: the time to start a sum afresh
    portion: float = 1.0  # of all rows, over the whole loop

    @property
    def parts(self) -> int:
        return len(self.loop.parts)

    def of(self, tensor: Tensor) -> Reference:
        """The block's first row in a tensor that has `per_sample` rows a sample."""
        return tensor.at(self.sample) + self.first * (tensor.size // self.per_sample)

    def call(
        self,
        kernel: Callable[..., None],
        *arguments: Any,
        flops: float = 0,
        moved: float = 0,
        fused: tuple[str, ...] = (),
    ) -> None:
        """Adds a call to the loop. The keywords only describe it, for the profiler."""
        words: list[Any] = []
        description = flatten(arguments, words)
        bodies = kernel.__name__, *fused
        call = Call(kernel, description, words, self.plan.label, flops * self.portion, moved, self.portion, bodies)
        self.loop.calls.append(call)


class Plan:
    def __init__(self, batch: int, dtype: DTypeLike, parts: int) -> None:
        self.batch, self.dtype, self.parts, self.keeps_weights = batch, np.dtype(dtype), parts, False
        self.label = Label()
        self.inputs: dict[str, int] = {}
        self.faults: list[str] = []
        self.deliveries: list[Delivery] = []
        self.sections: dict[str, list[Phase]] = {}
        # Unless the samples share out evenly, each call splits its rows instead, in a phase of its own.
        self.by_samples = -(-batch // parts) * parts <= 1.13 * batch
        self.section("main")

    def section(self, name: str) -> None:
        """Starts a run of phases that is called by itself. What it leaves for other sections stays untouched."""
        self._phases = self.sections[name] = []
        self._open_phase()

    def keep_weights(self) -> None:
        """Makes a section "weights" of the calls so far, and of all that prepare weights from now on.

        It need only run again once the weights change.
        """
        self.sections, self.keeps_weights = {"weights": self._phases}, True
        self.section("main")

    def calls(self, section: str = "main") -> Iterator[tuple[Loop, Call]]:
        for phase in self.sections[section]:
            if not isinstance(phase, PythonCall):
                yield from ((loop, call) for loop in phase for call in loop.calls)

    def pointers_used(self, section: str) -> set[str]:
        """The names of the `external` pointers that a section's calls are given."""
        bases = [word.base for _, call in self.calls(section) for word in call.words if isinstance(word, Reference)]
        used = {term for base in bases if isinstance(base, Affine) for term in base.terms}
        return {name for name, term in self.inputs.items() if term in used}

    def input(self, name: str) -> Affine:
        """A number that is given with each run."""
        return variable(self.inputs.setdefault(name, symbols.FIRST_INPUT + len(self.inputs)))

    def external(self, name: str, dtype: DTypeLike | None = None) -> Reference:
        """A pointer that is given with each run."""
        return Reference(self.input(name), np.dtype(dtype or self.dtype))

    def fault(self, meaning: str) -> Fault:
        self.faults.append(meaning)
        return Fault(Reference(variable(symbols.FRAME), np.dtype(np.int64)), STEP, len(self.faults))

    def tensor(self, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Tensor:
        dtype = np.dtype(dtype or self.dtype)
        size = math.prod(shape) * dtype.itemsize
        return Tensor(Reference(Buffer(self.batch * size, size), dtype), shape)

    def output(self, shape: tuple[int, ...], out: Reference | None) -> Tensor:
        """A tensor at `out`, or else a new one."""
        return Tensor(out, shape) if out else self.tensor(shape)

    def buffer(self, size: int, dtype: DTypeLike | None = None) -> Reference:
        """Room for `size` numbers, which all parts see."""
        dtype = np.dtype(dtype or self.dtype)
        return Reference(Buffer(size * dtype.itemsize), dtype)

    def scratch(self, size: int) -> Reference:
        """Room for `size` numbers for each part, for one turn of one loop."""
        return Reference(Buffer(size * self.dtype.itemsize, private=True), self.dtype)

    def barrier(self) -> None:
        """What follows may read anything that any part wrote before."""
        self._open_phase()

    def _open_phase(self) -> None:
        self._before: list[Loop] = []
        self._loops: list[Loop] = []
        self._after: list[Loop] = []
        self._phases += [self._before, self._loops, self._after]

    def python(self, function: Callable[..., None], *tensors: Tensor) -> None:
        self._phases.append(PythonCall(function, tensors))
        self._open_phase()

    def _split(self, phase: list[Loop], items: int, grain: int, chunk: int | None, parts: range) -> Block:
        grains = -(-items // grain)
        parts = parts[:grains]
        largest = -(-grains // len(parts))
        turns = -(-largest // max(1, (chunk or largest * grain) // grain))
        loop = Loop(items, -(-largest // turns) * grain, parts, grain)
        phase.append(loop)
        return Block(self, loop, START, COUNT, loop.chunk)

    def split(self, items: int, grain: int = 1, chunk: int | None = None) -> Block:
        """A loop over any items, in a phase of its own."""
        return self.split_both(items, grain, chunk, rows=1)[0][0]

    def split_both(self, items: int, grain: int, chunk: int | None, rows: int) -> list[tuple[Block, range]]:
        """As `split`, but with more parts than grains, groups of parts go over the items for different rows."""
        self._open_phase()
        groups, loops = min(math.ceil(self.parts / math.ceil(items / grain)), rows), []
        for group in range(groups):
            parts, own_rows = (range(n * group // groups, n * (group + 1) // groups) for n in (self.parts, rows))
            loops.append((self._split(self._loops, items, grain, chunk, parts), own_rows))
        self._open_phase()
        return loops

    def before(self, items: int, grain: int = 1, chunk: int | None = None) -> Block:
        """A loop ahead of the current phase, for preparing weights without breaking up a loop over samples."""
        phase = [] if self.keeps_weights else self._before
        if self.keeps_weights:
            self.sections["weights"].append(phase)
        return self._split(phase, items, grain, chunk, range(self.parts))

    def each_part(self, items: int) -> Block:
        """A loop in which every part goes over all the items, to prepare its own copy of small weights."""
        loop = Loop(self.parts, 1, range(self.parts))
        self._loops.insert(len(self._loops) - 1, loop)
        return Block(self, loop, 0, items, items)

    def after(self, items: int, grain: int = 1, chunk: int | None = None) -> Block:
        """A loop behind the current phase, for adding up the parts' gradients."""
        return self._split(self._after, items, grain, chunk, range(self.parts))

    def _samples(self, least: int, most: int) -> Loop:
        """The open loop over samples if its chunk can be within these bounds, or else a new one."""
        share = -(-self.batch // self.parts)
        most = max(1, min(most, share))
        least = max(1, min(least, most))
        if not self._loops or max(least, self._loops[-1].chunk) > min(most, self._loops[-1].chunk_limit):
            self._loops.append(Loop(self.batch, least, range(self.parts), chunk_limit=most))
        loop = self._loops[-1]
        loop.chunk, loop.chunk_limit = max(least, loop.chunk), min(most, loop.chunk_limit)
        return loop

    def _own_rows(self, per_sample: int, chunk: int) -> Block:
        rows = self.split(self.batch * per_sample, chunk=chunk)
        return Block(self, rows.loop, START, COUNT, rows.capacity, samples=self.batch, per_sample=per_sample)

    def _joined_rows(self, per_sample: int, least: int, most: int) -> Block:
        loop = self._samples(least, most)
        samples = loop.chunk_limit
        return Block(self, loop, 0, COUNT * per_sample, samples * per_sample, START, samples, per_sample)

    def rows(self, per_sample: int, row_size: int, least: int = 1) -> Block:
        """A loop over the batch's rows of `row_size` numbers, giving a call `least` at a time if it can."""
        row_bytes = row_size * self.dtype.itemsize
        least = max(least, CALL_BYTES // row_bytes)
        most = max(2 * least, 4 * CPU.block_bytes // row_bytes)
        if not self.by_samples:
            return self._own_rows(per_sample, most)
        return self._joined_rows(per_sample, -(-least // per_sample), most // per_sample)

    def blocks(self, per_sample: int, size: int) -> Iterator[Block]:
        """Loops over the batch's rows about `size` at a time, for calls whose scratch memory grows with that."""
        pieces = round(per_sample / size)
        if not self.by_samples or pieces > MOST_UNROLLED:
            yield self._own_rows(per_sample, size)
        elif pieces <= 1:
            samples = max(1, round(size / per_sample))
            yield self._joined_rows(per_sample, samples, samples)
        else:
            loop, step = self._samples(1, 1), -(-per_sample // pieces // 6) * 6 or 1
            for first in range(0, per_sample, step):
                count, resumed = min(step, per_sample - first), 1 if first else RESUMED
                yield Block(self, loop, first, count, step, START, 1, per_sample, resumed, count / per_sample)

    def elements(self, tensor: Tensor) -> Block:
        return self.rows(tensor.size, 1)

    def pixels(self, tensor: Tensor, least: int = 1) -> Block:
        return self.rows(tensor.pixels, tensor.channels, least)
