"""Finds out which other thread pool holds the cores, from the time that its threads run. Only Linux tells."""

import math
import os
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from fastbp.runtime import crew, hosts

THREADS = Path("/proc/self/task")
CAN_WATCH = sys.platform == "linux" and THREADS.exists()

SHORTEST_PAUSE, LONGEST_PAUSE = 0.01, 0.1  # seconds between looks, which should take under 1% of the time
BUSY_SHARE = 0.1  # of the time since the last look: a thread that ran for longer is at work
CENSUS_SECONDS = 0.5  # between attempts to find the pool of an unknown thread
FIRST_STAY, LONGEST_STAY = 1.0, 64.0  # seconds on a host with no sign of others, before fastbp tries without it


def _cpu_seconds(thread_id: int) -> float:
    try:
        return time.clock_gettime(~thread_id << 3 | 6)  # how Linux names a thread's clock
    except OSError:  # it has ended
        return 0.0


@dataclass(eq=False)
class _Pool:
    host: hosts.Host | None  # None for threads that take no guests
    quiet_from: float = -math.inf  # until then, it may be running only because of fastbp's own last job
    stay: float = FIRST_STAY


class Watch:
    """Chooses the threads that run the parts, which changes no result."""

    def __init__(self) -> None:
        self._pools: dict[int, _Pool] = {}  # by the ids of their threads
        self._seconds: dict[int, float] = {}  # that each thread had run at the last look
        self._current = _Pool(None)
        self._host: hosts.Host | None = None
        self._looked = self._counted = self._leaving = -math.inf
        self._next_look = -math.inf if CAN_WATCH else math.inf

    def host(self) -> hosts.Host | None:
        """The pool that is busy, or None for the crew."""
        if (now := time.monotonic()) > self._next_look:
            self._look(now)
        return self._host

    def _look(self, now: float) -> None:
        since, self._looked = self._looked, now
        busy = self._busy_threads(now - since) - crew.thread_ids() - {threading.get_native_id()}
        pythons = {thread.native_id for thread in threading.enumerate()}
        self._next_look = now + min(max(100 * (time.monotonic() - now), SHORTEST_PAUSE), LONGEST_PAUSE)
        unknown = busy - pythons - self._pools.keys()
        if unknown and now > self._counted + CENSUS_SECONDS:
            self._identify(unknown)
            now = self._counted = time.monotonic()
        self._choose({self._pools[thread] for thread in busy & self._pools.keys()}, since, now)
        host = self._current.host
        # Another Python thread may be in the middle of a long job on a shared pool.
        self._host = None if host and host.is_shared and busy & pythons else host

    def _busy_threads(self, interval: float) -> set[int]:
        before = self._seconds
        self._seconds = {thread: _cpu_seconds(thread) for thread in map(int, os.listdir(THREADS))}
        self._pools = {thread: pool for thread, pool in self._pools.items() if thread in self._seconds}
        least = BUSY_SHARE * interval
        return {thread for thread, seconds in self._seconds.items() if seconds - before.get(thread, 0) > least}

    def _identify(self, unknown: set[int]) -> None:
        """Finds these threads' pools. It leaves asleep those whose threads are all known."""
        known = Counter(pool.host.name for pool in self._pools.values() if pool.host)
        for host in hosts.present():
            if known[host.name] + 1 >= host.threads():
                continue
            ids = host.thread_ids() - {0, threading.get_native_id()}
            pool = next((self._pools[thread] for thread in ids & self._pools.keys()), _Pool(host))
            self._pools |= dict.fromkeys(ids, pool)
            if not ids & unknown:
                pool.quiet_from = time.monotonic() + host.spin_seconds
            if not (unknown := unknown - ids):
                return
        self._pools |= dict.fromkeys(unknown, _Pool(None))

    def _choose(self, busy: set[_Pool], since: float, now: float) -> None:
        """Moves to a pool that others have kept busy `since` the last look, or goes home once a stay is over."""
        current = self._current
        if current.host:
            current.quiet_from = now + current.host.spin_seconds
            if current.host.was_used():
                self._leaving = max(self._leaving, now + FIRST_STAY)
        if others := [pool for pool in busy if since > pool.quiet_from]:
            self._current = pool = max(others, key=lambda pool: pool.host is not None)
            has_left_in_vain = since < pool.quiet_from + FIRST_STAY
            pool.stay = min(2 * pool.stay, LONGEST_STAY) if has_left_in_vain else FIRST_STAY
            self._leaving = now + pool.stay
        elif now > self._leaving:
            self._current = _Pool(None)
