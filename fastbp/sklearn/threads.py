"""How many threads an estimator uses. scikit-learn's own work in BLAS, so a limit on BLAS holds for these too."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from fastbp.runtime.threads import MAX_THREADS, available_cpus, get_num_threads
from fastbp.support.checks import whole_number


@cache
def _blas_libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _Blas:
    """BLAS has one setting for the whole process. This tells the user's own from the limit that L-BFGS puts on it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders = 0
        self._users_threads = MAX_THREADS
        if hasattr(os, "register_at_fork"):  # or a child could wait for ever on a thread that it does not have
            release = self._lock.release
            os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    def users_threads(self) -> int:
        with self._lock:
            if not self._holders:
                counts = [library.num_threads for library in _blas_libraries().lib_controllers]
                self._users_threads = max(filter(None, counts), default=MAX_THREADS)
            return self._users_threads

    @contextmanager
    def on_one_thread(self) -> Iterator[None]:
        """Until the last of any overlapping fits ends, since each would restore the limit that it found."""
        with self._lock:
            if not self._holders:
                self.users_threads()
                self._limit = _blas_libraries().limit(limits=1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.restore_original_limits()


blas = _Blas()


def threads_for(n_jobs: int | None) -> int:
    """A negative `n_jobs` counts back from the default, as in joblib."""
    if n_jobs is not None and n_jobs >= 0:
        return whole_number(n_jobs, "n_jobs", most=MAX_THREADS)
    default, allowed = get_num_threads(), blas.users_threads()
    if allowed < len(available_cpus()):
        default = min(default, allowed)
    return max(1, default + 1 + int(n_jobs)) if n_jobs else default
