"""How many threads to use."""

import math
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import numba
import psutil
import threadpoolctl

from fastbp.support.checks import whole_number

MAX_THREADS = 1024
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_chosen: int | None = None
_limit: int | None = None  # threadpoolctl's
on_change: list[Callable[[], None]] = []  # for those who keep plans without asking for the number each time


def available_cpus() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def _quota_files() -> Iterator[list[Path]]:
    """Those of the process's control group and of all above it, under cgroups v2 or v1."""
    for line in OWN_CGROUPS.read_bytes().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = os.fsdecode(line).split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield [CGROUPS / group / "cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [CGROUPS / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]


def _quota() -> float:
    """The CPUs that a container, a service or a job may use."""
    readable = [files for files in _quota_files() if all(os.access(file, os.R_OK) for file in files)]
    pairs = [" ".join(file.read_text() for file in files).split() for files in readable]
    return min((math.ceil(int(quota) / int(period)) for quota, period in pairs if quota.isdigit()), default=math.inf)


@cache
def _usable_cpus() -> int:
    return int(min(len(available_cpus()), _quota()))


@cache
def _default(processes: int = 1) -> int:
    """A core's second thread would only share its multipliers and its cache."""
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    cores = min(_usable_cpus(), psutil.cpu_count(logical=False) or MAX_THREADS) // processes
    limits = cores, numba.config.NUMBA_NUM_THREADS, int(openmp) if openmp.isdigit() else math.inf, MAX_THREADS
    return max(1, int(min(limits)))


def get_num_threads() -> int:
    """The number of parts into which work is split. By default, the physical cores that this process may use."""
    return _limit or _chosen or _default()


def following(other: int) -> int:
    """For work within another library, whose setting counts unless fastbp has its own."""
    return _limit or _chosen or min(other, _usable_cpus())


def _change(chosen: int | None, limit: int | None) -> None:
    global _chosen, _limit
    _chosen, _limit = chosen, limit
    for notify in on_change:
        notify()


def set_num_threads(threads: int | None) -> None:
    """Sets the number of threads for the whole process. None restores the default."""
    _change(None if threads is None else whole_number(threads, "threads", most=MAX_THREADS), None)


def share_cpus(processes: int) -> None:
    """Lowers the default, where this many processes run on the same CPUs."""
    set_num_threads(_chosen or _default(processes))


class _Controller(threadpoolctl.LibController):
    """threadpoolctl knows a pool by its library's file. fastbp has none, so LLVM's, which makes its code, stands in."""

    user_api = internal_api = "fastbp"
    filename_prefixes = "libllvmlite", "llvmlite"

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, threads: int) -> None:
        """To restore the earlier number lifts the limit."""
        _change(_chosen, None if threads == (_chosen or _default()) else max(1, min(threads, MAX_THREADS)))

    def get_version(self) -> None:
        return None


threadpoolctl.register(_Controller)
