"""A plan: the kernel calls of one job, in loops, in the order in which they were asked for.

It holds no barriers, for `scheduler.py` derives those. It serves a range of batch sizes: `plan.batch` stands for the
size of a run, and `plan.capacity` is the largest, by which memory is reserved and algorithms are chosen.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastbp.runtime import symbols
from fastbp.runtime.compiler import flatten
from fastbp.runtime.footprints import Access, accesses_of
from fastbp.runtime.loops import Call, Label, Loop, PythonCall
from fastbp.runtime.runner import Fault
from fastbp.runtime.sizing import Sizing
from fastbp.runtime.symbols import Affine, Buffer, Reference, Tensor, memory_of, variable
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU

START, COUNT, SPAN, RESUMED, PART, STEP, FIRST_SAMPLE = map(variable, range(symbols.FRAME))
CALL_BYTES = 4096  # a call on less data than this is mostly overhead
GROUP_COST = 1.2  # of twice as many groups in `split_both`
MOST_UNROLLED = 32  # blocks of one sample, beyond which they get a loop of their own

# No memory at all: a call that may report a fault counts as writing this, and one that awaits the checks as reading it.
VERDICT = Reference(Buffer(0), np.dtype(np.int64))


@dataclass(frozen=True)
class Block:
    """The items that a call is given in one turn of its loop: `count` rows from row `first` of sample `sample`."""

    plan: Plan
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
    def parts(self) -> Index:
        """How many parts get any items. Only their shares of a sum are written."""
        loop = self.loop
        return self.plan.of_count(loop.items, lambda items: min(len(loop.parts), -(-items // loop.grain)))

    def of(self, tensor: Tensor) -> Reference:
        """The block's first row in a tensor that has `per_sample` rows a sample."""
        return tensor.at(self.sample) + self.first * (tensor.size // self.per_sample)

    def call(
        self,
        kernel: Callable[..., None],
        *arguments: Any,
        awaits_checks: bool = False,
        flops: float = 0,
        moved: float = 0,
        fused: tuple[str, ...] = (),
        **hints: Any,
    ) -> None:
        """Adds a call to the loop. One that `awaits_checks` runs only if no call of its section reports a fault.

        `flops`, `moved` and `fused` are for the profiler, and `hints` for the kernel's footprint.
        """
        words: list[Any] = []
        description = flatten(arguments, words)
        accesses = accesses_of(kernel, arguments, hints)
        may_fault = Fault in map(type, arguments)
        if may_fault or awaits_checks:
            accesses.append(Access(VERDICT, (0,), int(awaits_checks), may_fault))
        profile = flops * self.portion, moved, self.portion, (kernel.__name__, *fused)
        self.loop.calls.append(Call(kernel, description, words, accesses, awaits_checks, self.plan.label, *profile))


class Plan:
    """With `folds_constants`, calls that read only weights run once for many runs, so preparing weights is free."""

    def __init__(
        self, sizing: Sizing, dtype: DTypeLike, precision: str = "full", folds_constants: bool = False
    ) -> None:
        self.sizing = sizing
        self.capacity = sizing.most
        self.batch: Index = sizing.most if sizing.least == sizing.most else variable(symbols.BATCH)
        self.parts = sizing.parts
        self.dtype = np.dtype(dtype)
        self.precision = precision
        self.folds_constants = folds_constants
        self.label = Label()
        self.inputs: dict[str, int] = {}  # the variable of each
        self.derived: dict[str, Callable[[int], int]] = {}  # the inputs that follow from the batch size
        self.faults: list[tuple[str, type[Exception]]] = []
        self.sections: dict[str, list[Loop | PythonCall]] = {}
        self.section("main")

    def section(self, name: str) -> None:
        """Starts or resumes a run of calls that is launched by itself. What it leaves for others stays untouched."""
        self._loops = self.sections.setdefault(name, [])

    @property
    def calls_python(self) -> bool:
        return any(isinstance(loop, PythonCall) for section in self.sections.values() for loop in section)

    def input(self, name: str) -> Affine:
        """A number that is given with each run."""
        return variable(self.inputs.setdefault(name, symbols.FIRST_INPUT + len(self.inputs)))

    def external(self, name: str, dtype: DTypeLike | None = None) -> Reference:
        """A pointer that is given with each run."""
        return Reference(self.input(name), np.dtype(dtype or self.dtype))

    def at_batch(self, count: Index, batch: int) -> int:
        """A number that grows with the batch, for one batch size."""
        return (
            count.constant + symbols.coefficient(count, symbols.BATCH) * batch if isinstance(count, Affine) else count
        )

    def most(self, count: Index) -> int:
        return self.at_batch(count, self.capacity)

    def of_count(self, count: Index, function: Callable[[int], int]) -> Index:
        """function(count), for a count that may grow with the batch and a function that never falls."""

        def of_batch(batch: int) -> int:
            return function(self.at_batch(count, batch))

        if (largest := of_batch(self.capacity)) == of_batch(self.sizing.least):
            return largest
        name = f"derived {len(self.derived)}"
        self.derived[name] = of_batch
        return self.input(name)

    def fault(self, meaning: str, kind: type[Exception] = FloatingPointError) -> Fault:
        self.faults.append((meaning, kind))
        return Fault(Reference(variable(symbols.FRAME), np.dtype(np.int64)), STEP, len(self.faults))

    def tensor(self, shape: tuple[int, ...], dtype: DTypeLike | None = None, is_batch: bool = True) -> Tensor:
        if not is_batch:
            return Tensor(self.buffer(math.prod(shape), dtype), shape, is_batch=False)
        dtype = np.dtype(dtype or self.dtype)
        size = math.prod(shape) * dtype.itemsize
        return Tensor(Reference(Buffer(self.capacity * size, size), dtype), shape)

    def buffer(self, size: int, dtype: DTypeLike | None = None) -> Reference:
        """Room for `size` numbers, which all parts see."""
        dtype = np.dtype(dtype or self.dtype)
        return Reference(Buffer(size * dtype.itemsize), dtype)

    def scratch(self, size: int, dtype: DTypeLike | None = None) -> Reference:
        """Room for `size` numbers for each part, for one turn of one loop."""
        dtype = np.dtype(dtype or self.dtype)
        return Reference(Buffer(size * dtype.itemsize, private=True), dtype)

    def python(
        self, function: Callable[..., None], inputs: Sequence[Tensor] = (), outputs: Sequence[Tensor] = ()
    ) -> None:
        self._loops.append(PythonCall(function, tuple(inputs), tuple(outputs), self.label))

    def split(self, items: Index, grain: int = 1, chunk: int | None = None, parts: range | None = None) -> Block:
        """A loop over any items, which go to the parts in multiples of `grain`."""
        most_items = self.most(items)
        grains = -(-most_items // grain)
        parts = (parts or range(self.parts))[:grains]
        largest = -(-grains // len(parts))
        turns = -(-largest // max(1, (chunk or largest * grain) // grain))
        loop = Loop(items, most_items, -(-largest // turns) * grain, parts, grain)
        self._loops.append(loop)
        return Block(self, loop, START, COUNT, loop.chunk)

    def split_both(self, items: int, grain: int, chunk: int | None, rows: Index) -> Iterator[tuple[Block, Block]]:
        """As `split`, but if grains share out unevenly, groups of parts go over the items for different rows.

        Yields each group's items and its rows.
        """
        grains, most_groups = math.ceil(items / grain), min(self.parts, self.at_batch(rows, self.sizing.least))

        def longest_share(groups: int) -> float:
            """Each further group repeats some work."""
            own = math.ceil(grains / (self.parts // groups)) * math.ceil(self.most(rows) / groups)
            return own * GROUP_COST ** math.log2(groups)

        groups = min(range(1, most_groups + 1), key=longest_share)
        inner_bounds = [self.of_count(rows, lambda rows, n=n: rows * n // groups) for n in range(1, groups)]  # type: ignore[misc]
        bounds = [0, *inner_bounds, rows]
        family = object() if groups > 1 else None
        for group in range(groups):
            parts = range(self.parts * group // groups, self.parts * (group + 1) // groups)
            block = self.split(items, grain, chunk, parts)
            block.loop.family = family
            first, stop = bounds[group : group + 2]
            capacity = math.ceil(self.most(rows) / groups)
            yield block, Block(self, block.loop, first, stop + first * -1, capacity, portion=1 / groups)

    def part_by_part(self) -> Iterator[Block]:
        """A loop of one turn for each part alone, for work that is cut up by hand. All of them share a phase."""
        family = object()
        for part in range(self.parts):
            block = self.split(1, parts=range(part, part + 1))
            block.loop.family = family
            yield block

    def where_written(self, array: Reference, size: int, grain: int) -> Block | None:
        """The loop that last wrote this array, as one over its elements, if it takes them in order and in grains."""
        for loop in reversed(self._loops):
            if isinstance(loop, PythonCall):
                return None
            targets = (access.start.at_home() for call in loop.calls for access in call.accesses if access.writes)
            for target in targets:
                if target.extent == array.extent and memory_of(target) == memory_of(array):
                    row = symbols.coefficient(target.offset, symbols.START)
                    is_in_order = row * loop.most_items == size and row * loop.grain % grain == 0 and not loop.family
                    return Block(self, loop, START * row, COUNT * row, loop.chunk * row) if is_in_order else None
        return None

    def each_part(self, items: int) -> Block:
        """A loop in which every part goes over all the items, to prepare its own copy of small weights."""
        return Block(self, self.split(self.parts).loop, 0, items, items)

    def _samples(self, least: int, most: int) -> Loop:
        """A loop over samples, whose chunk must stay within these bounds if it is joined with others."""
        most = max(1, min(most, -(-self.capacity // self.parts)))
        parts = range(min(self.parts, self.capacity))
        loop = Loop(self.batch, self.capacity, max(1, min(least, most)), parts, chunk_limit=most)
        self._loops.append(loop)
        return loop

    def _own_rows(self, per_sample: int, chunk: int, is_batch: bool = True) -> Block:
        rows = self.split(self.batch * per_sample if is_batch else per_sample, chunk=chunk)
        return Block(self, rows.loop, START, COUNT, rows.capacity, samples=self.capacity, per_sample=per_sample)

    def _whole_samples(self, per_sample: int, least: int, most: int) -> Block:
        loop = self._samples(least, most)
        samples = loop.chunk_limit
        return Block(self, loop, 0, COUNT * per_sample, samples * per_sample, START, samples, per_sample)

    def rows(self, per_sample: int, row_size: int, least: int = 1, is_batch: bool = True) -> Block:
        """A loop over the batch's rows of `row_size` numbers, giving a call `least` at a time if it can."""
        row_bytes = row_size * self.dtype.itemsize
        least = max(least, CALL_BYTES // row_bytes)
        most = max(2 * least, 4 * CPU.block_bytes // row_bytes)
        if not (is_batch and self.sizing.by_samples):
            return self._own_rows(per_sample, most, is_batch)
        return self._whole_samples(per_sample, -(-least // per_sample), most // per_sample)

    def blocks(self, per_sample: int, size: int) -> Iterator[Block]:
        """Loops over the batch's rows about `size` at a time, for calls whose scratch memory grows with that."""
        pieces = round(per_sample / size)
        if not self.sizing.by_samples or pieces > MOST_UNROLLED:
            yield self._own_rows(per_sample, size)
        elif pieces <= 1:
            samples = max(1, round(size / per_sample))
            yield self._whole_samples(per_sample, samples, samples)
        else:
            loop = self._samples(1, 1)
            step = -(-per_sample // pieces // 6) * 6 or 1
            for first in range(0, per_sample, step):
                count = min(step, per_sample - first)
                resumed = 1 if first else RESUMED
                yield Block(self, loop, first, count, step, START, 1, per_sample, resumed, count / per_sample)

    def elements(self, tensor: Tensor) -> Block:
        return self.rows(tensor.size, 1, is_batch=tensor.is_batch)

    def pixels(self, tensor: Tensor, least: int = 1) -> Block:
        return self.rows(tensor.pixels, tensor.channels, least, tensor.is_batch)
