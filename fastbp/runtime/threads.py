"""How many threads to use."""

import math
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numba

from fastbp.support.checks import whole_number

MAX_THREADS = 1024
CGROUPS = Path("/sys/fs/cgroup")

_chosen: int | None = None
on_change: list[Callable[[], None]] = []  # for those who keep plans without asking for the number each time


def available_cpus() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _quota() -> float:
    """The CPUs that a container may use, under cgroups v2 or v1."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if all((CGROUPS / file).exists() for file in files):
            quota, period = " ".join((CGROUPS / file).read_text() for file in files).split()
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else math.inf
    return math.inf


@cache
def _default(processes: int = 1) -> int:
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    cpus = _usable_cpus.__wrapped__() // processes
    limits = cpus, numba.config.NUMBA_NUM_THREADS, int(openmp) if openmp.isdigit() else math.inf, MAX_THREADS
    return max(1, int(min(limits)))


def get_num_threads() -> int:
    """The number of parts into which work is split. By default, the CPUs that this process may use."""
    return _chosen or _default()


@cache
def _usable_cpus() -> int:
    return int(min(len(available_cpus()), _quota()))


def following(other: int) -> int:
    """For work within another library, whose setting counts unless fastbp has its own."""
    return _chosen or min(other, _usable_cpus())


def set_num_threads(threads: int) -> None:
    """Sets the number of threads for the whole process."""
    global _chosen
    _chosen = whole_number(threads, "threads", most=MAX_THREADS)
    for notify in on_change:
        notify()


def share_cpus(processes: int) -> None:
    """Lowers the default, where this many processes run on the same CPUs."""
    set_num_threads(_chosen or _default(processes))
