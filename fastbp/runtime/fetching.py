"""Fetches what a loop is about to need from memory, while its products keep the multipliers busy.

A batch norm, a pool or a residual sum has almost no arithmetic, and would only wait for memory. A product has no need
of memory. So each turn of a loop lists its *errands*, the stretches of memory that it or the next turn will touch, and
every step of a product prefetches a little of them. No result depends on any of this.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fastbp.runtime import symbols
from fastbp.runtime.compiler import flatten, kernel
from fastbp.runtime.loops import Call, Loop
from fastbp.runtime.symbols import Affine, Reference, coefficient, memory_of, variable
from fastbp.simd.bridge import Pointer
from fastbp.simd.cpu import CPU
from fastbp.simd.memory import address_of

MOST_ERRANDS = 8
LINE_BYTES = 64
PACE_UNIT = 2**16  # multiply-adds
LEAST_WORK = 2**20  # multiply-adds of a loop, to be worth a look
HASTE = 1.3  # so that errands end before the products do

# A thread's list: where fetching has come, and where that errand stops; the bytes to fetch for each `PACE_UNIT`; the
# number of errands begun and of all; then each one's start and stop.
CURSOR, STOP, PACE, BEGUN, LISTED, FIRST_ERRAND = range(6)
LIST_WORDS = FIRST_ERRAND + 2 * MOST_ERRANDS
ERRANDS = Reference(variable(symbols.ERRANDS), symbols.WORD)


@kernel
def pace_of(size: float, work: float) -> int:
    """To fetch this many bytes in the course of this many multiply-adds."""
    return int(HASTE * PACE_UNIT * size / work)


@kernel
def list_errand(errands: Pointer, number: int, start: int, size: int, pace: int) -> None:
    """They come in order. Number 0 ends all earlier ones."""
    if number == 0:
        errands[CURSOR] = errands[STOP] = errands[BEGUN] = errands[LISTED] = 0
        errands[PACE] = pace
    if size:
        errands[FIRST_ERRAND + 2 * errands[LISTED]] = start
        errands[FIRST_ERRAND + 2 * errands[LISTED] + 1] = start + size
        errands[LISTED] += 1


@kernel
def is_done(errands: Pointer) -> bool:
    return errands[CURSOR] >= errands[STOP] and errands[BEGUN] == errands[LISTED]


@kernel
def take_errand(errands: Pointer, steps: int, step_work: int) -> tuple[int, int]:
    """For a loop of so many steps, of `step_work` multiply-adds each: the first address to prefetch, and the stride."""
    if is_done(errands):
        return address_of(errands), 0
    if errands[CURSOR] >= errands[STOP]:
        errands[CURSOR] = errands[FIRST_ERRAND + 2 * errands[BEGUN]]
        errands[STOP] = errands[FIRST_ERRAND + 2 * errands[BEGUN] + 1]
        errands[BEGUN] += 1
    start, stride = errands[CURSOR], min(LINE_BYTES, errands[PACE] * step_work // PACE_UNIT + 1)
    errands[CURSOR] = start + steps * stride
    return start, stride


def _runs_errands(call: Call) -> bool:
    return any(word is ERRANDS for word in call.words)


class _Walk(NamedTuple):
    """Memory that a loop goes through, turn by turn."""

    start: Affine  # the address of this turn's
    item_bytes: int
    is_early: bool  # a turn needs it before it could have fetched it, so the turn before does that


def _walks(loop: Loop, resolve: Callable[[Any], Affine]) -> list[_Walk]:
    """In the order in which their errands fall due."""
    first_touches: dict[Hashable, tuple[Reference, bool]] = {}
    is_early = True
    for call in loop.calls:
        for start in (access.start for access in call.accesses):
            if coefficient(start.offset, symbols.START):
                first_touches.setdefault(memory_of(start), (start, is_early))
        is_early = is_early and not _runs_errands(call)
    walks: dict[Hashable, _Walk] = {}  # one for each place, which buffers may share
    for start, is_early in first_touches.values():
        address = resolve(start)
        if (item_bytes := coefficient(address, symbols.START)) >= LINE_BYTES:  # 0 if only one chunk has room
            walks.setdefault((address.constant, *address.terms.items()), _Walk(address, item_bytes, is_early))
    return sorted(walks.values(), key=lambda walk: walk.is_early)[:MOST_ERRANDS]


def add_errands(loop: Loop, resolve: Callable[[Any], Affine]) -> None:
    """To a loop that has products, and more data than the cores' own caches hold."""
    work = sum(call.flops / 2 for call in loop.calls if call.flops and _runs_errands(call))
    walks = _walks(loop, resolve) if work >= LEAST_WORK else []
    total_bytes = loop.most_items * sum(walk.item_bytes for walk in walks)
    if total_bytes < CPU.block_bytes * len(loop.parts):
        return
    pace = pace_of(total_bytes, work)
    calls = []
    for number, (start, item_bytes, is_early) in enumerate(walks):
        if is_early:
            start += loop.chunk * item_bytes
        size = variable(symbols.NEXT_SPAN if is_early else symbols.COUNT) * item_bytes
        words: list[Any] = []
        description = flatten((ERRANDS, number, start, size, pace), words)
        calls.append(Call(list_errand, description, words, [], False, loop.calls[0].label, 0, 0, 0, ("list_errand",)))
    loop.calls = [*calls, *loop.calls]
