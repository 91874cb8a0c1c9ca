"""Arranges a plan's loops in phases, from what their calls read and write.

A loop that reads what another has written, or overwrites what another has read, comes after it. It needs a barrier
unless each part meets only its own data there. Loops over samples that need none are joined, so that a few samples go
through many layers while they are in the core's cache. Two plain writes never overlap, and so need no order.
"""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fastbp.runtime import symbols
from fastbp.runtime.footprints import Access
from fastbp.runtime.loops import Loop, Phase, PythonCall, Sections
from fastbp.runtime.plan import VERDICT, Plan
from fastbp.runtime.symbols import Buffer, Reference, coefficient, memory_of

CONSTANTS = "constants"  # the section that need only run again once the weights have changed


class Touch(NamedTuple):
    """What the order of loops depends on, of one access."""

    owner: Hashable  # equal in two accesses if each part meets only its own data in both; None if it may meet any
    reads: bool
    writes: bool
    is_over_samples: bool

    def must_follow(self, earlier: Touch) -> bool:
        return (self.reads and earlier.writes) or (self.writes and earlier.reads)

    def needs_barrier(self, earlier: Touch) -> bool:
        runs_earlier = earlier.is_over_samples and not self.is_over_samples  # see `_OpenPhase`
        return self.owner is None or self.owner != earlier.owner or runs_earlier


type Touches = set[tuple[Hashable, Touch]]  # of one loop, each with its piece of memory


@dataclass
class _OpenPhase:
    """Loops over samples stay together, so the others go before them or, once no more can join, behind."""

    before: list[Loop] = field(default_factory=list)
    samples: list[Loop] = field(default_factory=list)
    behind: list[Loop] = field(default_factory=list)

    def closed(self, parts: int) -> list[Loop]:
        """The loops of one layer are joined first, for they pass the most to one another."""
        by_layer = itertools.groupby(self.samples, lambda loop: loop.calls[0].label.layer)
        samples = _joined(loop for _, own in by_layer for loop in _joined(own))
        others = _spread([*self.before, *self.behind], parts)
        return [*others[: len(self.before)], *samples, *others[len(self.before) :]]


def _joined(loops: Iterable[Loop]) -> list[Loop]:
    """Neighbours become one loop, as long as some chunk suits them all."""
    joined: list[Loop] = []
    for loop in loops:
        last = joined[-1] if joined else None
        if last and max(last.chunk, loop.chunk) <= min(last.chunk_limit, loop.chunk_limit):
            last.chunk = max(last.chunk, loop.chunk)
            last.chunk_limit = min(last.chunk_limit, loop.chunk_limit)
            last.calls += loop.calls
        else:
            joined.append(replace(loop, calls=[*loop.calls]))
    return joined


def _spread(loops: Iterable[Loop], parts: int) -> list[Loop]:
    """Loops that are too short for all parts take turns, unless they have been given their parts for a reason."""
    spread, first = [], 0
    for loop in loops:
        count = len(loop.parts)
        if count < parts and not loop.family and not any(_owner(loop, access.start) for access in _accesses(loop)):
            first = first if first + count <= parts else 0
            loop = replace(loop, parts=range(first, first + count))
            first += count
        spread.append(loop)
    return spread


def _accesses(loop: Loop) -> Iterator[Access]:
    for call in loop.calls:
        for access in call.accesses:
            if not (isinstance(access.start.base, Buffer) and access.start.base.private):
                yield access


def _owner(loop: Loop, start: Reference) -> Hashable:
    if share := coefficient(start.offset, symbols.PART):
        return "part", share
    if loop.is_over_samples and (sample := coefficient(start.offset, symbols.START)):
        return "sample", sample
    return None


class _Pieces:
    """Cuts flat arrays wherever the extent of a pointer starts or stops."""

    def __init__(self, loops: Sequence[Loop]) -> None:
        cuts: defaultdict[Hashable, set[int]] = defaultdict(set)
        for access in itertools.chain.from_iterable(map(_accesses, loops)):
            if (start := access.start.at_home()).extent is not None:
                cuts[memory_of(start)] |= {start.extent.start, start.extent.stop}
        self._cuts = {memory: sorted(places) for memory, places in cuts.items()}

    def under(self, start: Reference) -> list[Hashable]:
        memory = memory_of(start)
        if (cuts := self._cuts.get(memory)) is None:
            return [memory]
        extent = start.extent or range(cuts[0], cuts[-1])
        return [(memory, piece) for piece in range(bisect_left(cuts, extent.start), bisect_left(cuts, extent.stop))]


def _writes_a_batch(loop: Loop) -> bool:
    return any(access.writes and getattr(access.start.base, "sample_size", 0) for access in _accesses(loop))


def _touches(loop: Loop, pieces: _Pieces) -> Touches:
    found: Touches = set()
    for access in _accesses(loop):
        start = access.start.at_home()
        touch = Touch(_owner(loop, start), access.reads != 0, access.writes, loop.is_over_samples)
        found.update((piece, touch) for piece in pieces.under(start))
    return found


def _leads(loops: Sequence[Loop], touches: Sequence[Touches]) -> list[int]:
    """For each loop that prepares something for work on the batch, how many barriers lie between the two."""
    readers: defaultdict[Hashable, dict[Touch, int]] = defaultdict(dict)  # of each piece, with their longest leads
    leads = []
    for loop, own in zip(reversed(loops), reversed(touches), strict=True):
        needed = [0]
        if not (loop.is_over_samples or _writes_a_batch(loop)):
            written = [(piece, touch) for piece, touch in own if touch.writes]
            needed = [lead + later.needs_barrier(touch) for p, touch in written for later, lead in readers[p].items()]
        leads.append(max(needed, default=0))
        for piece, touch in own:
            if needed and touch.reads and not touch.writes:
                readers[piece][touch] = max(leads[-1], readers[piece].get(touch, 0))
    return leads[::-1]


def _phases(loops: Sequence[Loop], parts: int) -> list[Phase]:
    """Each loop goes as early as it may, but no further back than the batch has come, so that memory is short-lived.

    One that prepares weights goes back by its lead, and then holds nobody up.
    """
    pieces = _Pieces(loops)
    all_touches = [_touches(loop, pieces) for loop in loops]
    phases: defaultdict[int, _OpenPhase] = defaultdict(_OpenPhase)
    latest: defaultdict[Hashable, dict[Touch, int]] = defaultdict(dict)  # for each piece, the last phase of each touch
    family = None
    front = 0  # the last phase that has worked on the batch
    for loop, touches, lead in zip(loops, all_touches, _leads(loops, all_touches), strict=True):
        if not loop.family or loop.family is not family:
            family = loop.family
            follows = [(touch, *earlier) for piece, touch in touches for earlier in latest[piece].items()]
            after = [phase + own.needs_barrier(touch) for own, touch, phase in follows if own.must_follow(touch)]
            number = max([front - lead, *after])
        for piece, touch in touches:
            latest[piece][touch] = max(number, latest[piece].get(touch, number))
        if loop.is_over_samples:
            phases[number].samples.append(loop)
        else:
            (phases[number].behind if number < front else phases[number].before).append(loop)
        if loop.is_over_samples or _writes_a_batch(loop):
            front = max(front, number)
    return [phase.closed(parts) for _, phase in sorted(phases.items())]


def _without_constants(loops: list[Loop | PythonCall]) -> tuple[list[Loop | PythonCall], list[Loop | PythonCall]]:
    """The loops that make buffers from nothing but fixed arrays, and all the others."""
    made: set[Hashable] = set()

    def is_constant(access: Access) -> bool:
        base = access.start.at_home().base
        if not isinstance(base, Buffer):
            return isinstance(base, np.ndarray) and not access.writes
        return not base.sample_size and (memory_of(access.start) in made or access.reads == 0)

    constant: list[Loop | PythonCall] = []
    others: list[Loop | PythonCall] = []
    for loop in loops:
        if isinstance(loop, Loop) and all(map(is_constant, _accesses(loop))):
            made.update(memory_of(access.start) for access in _accesses(loop) if access.writes)
            made.discard(memory_of(VERDICT))
            constant.append(loop)
        else:
            others.append(loop)
    return constant, others


def _awaits_checks(loop: Loop | PythonCall) -> bool:
    return isinstance(loop, Loop) and any(call.awaits_checks for call in loop.calls)


def schedule(plan: Plan) -> Sections:
    """A call of Python is a phase of its own, which nothing moves past. What awaits the checks goes last."""
    sections = {name: sorted(section, key=_awaits_checks) for name, section in plan.sections.items()}
    if plan.folds_constants:
        constant, sections["main"] = _without_constants(sections["main"])
        sections = {CONSTANTS: constant, **sections} if constant else sections
    scheduled: Sections = {name: [] for name in sections}
    for name, section in sections.items():
        for is_python, group in itertools.groupby(section, lambda loop: isinstance(loop, PythonCall)):
            run: list = list(group)
            scheduled[name] += run if is_python else _phases([loop for loop in run if loop.calls], plan.parts)
    return scheduled
