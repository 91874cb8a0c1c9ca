"""Lets a slow core and a fast one trade their parts in the middle of a phase, so that both end together.

Laptops mix two kinds of core, and a virtual core is slow while a stranger uses the same real one. Whoever runs a part,
its calls are made in the same order, so a trade changes no result.

A worker that may trade shows its progress at its *stall*, and keeps that open. At a checkpoint it looks for a worker
that is well ahead, closes its own stall, leaves an offer at the other's, and waits. The other answers after its next
call. Only open stalls get offers, and only closed ones wait, so no two workers wait for each other.
"""

from typing import NamedTuple

from fastbp.runtime.compiler import kernel
from fastbp.runtime.loops import Loop
from fastbp.runtime.threads import MAX_THREADS
from fastbp.runtime.waiting import wait_a_moment
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.system import atomic_load, atomic_replace, atomic_swap

# For cores whose speeds are as 1 to r, a trade is best when the slow one has done 1 / (1 + r) of its part. Progress
# counts only products, so it may lag behind the time, and once the fast core has finished it is too late.
CHECKPOINT = 0.3
LEAD = 1.15  # by which another must be ahead
LEAST_WORK = 2**24  # floating-point operations of a part, to repay filling two caches again

STRIDE = 16  # words from one worker's stall to the next
PROGRESS, OFFER, ANSWER = range(3)
CLOSED, OPEN = 0, 1  # any larger word is a `Place`
ALL_CALLS = 2**48
NOBODY = -1


class Place(NamedTuple):
    """How far a part has come in a phase."""

    part: int
    calls: int  # that have been made. A worker that trades has made at least one


class Market(NamedTuple):
    stalls: Pointer
    workers: int
    own: int
    yield_address: Index


def checkpoint_of(phase: list[Loop], parts: int) -> int:
    """The floating-point operations after which a worker looks for a trade, or 0 if the phase is too short for one."""
    work = sum(call.flops for loop in phase for call in loop.calls) / parts
    return round(CHECKPOINT * work) if parts > 1 and work >= LEAST_WORK else 0


@kernel
def stall_of(market: Market, worker: int) -> Pointer:
    return market.stalls + worker * STRIDE


@kernel
def open_stall(market: Market) -> None:
    own = stall_of(market, market.own)
    own[PROGRESS] = own[ANSWER] = 0
    atomic_swap(own + OFFER, OPEN)


@kernel
def leader(market: Market) -> int:
    """The worker that is furthest ahead of this one and would trade, if any is ahead enough."""
    found, most = NOBODY, int(LEAD * stall_of(market, market.own)[PROGRESS])
    for worker in range(market.workers):
        stall = stall_of(market, worker)
        if atomic_load(stall + OFFER) == OPEN and stall[PROGRESS] > most:
            found, most = worker, stall[PROGRESS]
    return found


@kernel
def should_stop(market: Market, work: int, checkpoint: int) -> bool:
    """After a call that did this much work: whether a trade is in sight."""
    own = stall_of(market, market.own)
    before = own[PROGRESS]
    own[PROGRESS] = before + work
    return atomic_load(own + OFFER) != OPEN or (before < checkpoint <= before + work and leader(market) != NOBODY)


@kernel
def trade(market: Market, place: Place) -> Place:
    """Closes this worker's stall. Returns where it goes on: at another's place, or else at its own."""
    own = stall_of(market, market.own)
    given = place.calls * MAX_THREADS + place.part
    taken = atomic_swap(own + OFFER, CLOSED)
    if taken != OPEN:
        atomic_swap(stall_of(market, taken % MAX_THREADS) + ANSWER, given)
    else:
        other = NOBODY if place.calls == ALL_CALLS else leader(market)
        if other == NOBODY or not atomic_replace(stall_of(market, other) + OFFER, OPEN, given):
            return place
        waits = 0
        while not atomic_load(own + ANSWER):
            waits = wait_a_moment(waits, market.yield_address)
        taken = own[ANSWER]
    return Place(taken % MAX_THREADS, taken // MAX_THREADS)
