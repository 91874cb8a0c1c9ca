"""The progress bar."""

import os
import threading
import warnings

from tqdm import TqdmExperimentalWarning

with warnings.catch_warnings(action="ignore", category=TqdmExperimentalWarning):
    from tqdm.autonotebook import tqdm  # as tqdm.auto, which would also import asyncio


class ProgressBar(tqdm):
    """tqdm would start a thread, and make a multiprocessing lock, which fixes the start method of the process."""

    monitor_interval = 0


def _new_lock() -> None:
    ProgressBar.set_lock(threading.RLock())


_new_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)
