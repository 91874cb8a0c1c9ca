"""The ranks as a team: they keep in step, one of them speaks for all, and a failure ends them all."""

import atexit
import os
import sys
import threading
from types import TracebackType
from typing import Any

import numpy as np
from mpi4py import MPI

from fastbp.runtime import threads

MESSAGE_NUMBERS = 2**28  # MPI counts in 32 bits


class Team:
    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD.Dup()  # so that the script's own messages cannot be taken for ours
        self.rank, self.size, self.is_leader = self._world.rank, self._world.size, self._world.rank == 0
        if self.size == 1:
            return
        self._report, sys.excepthook = sys.excepthook, self._abort
        atexit.register(self._leave)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._go_alone)
        places = self.meet("starting", (MPI.Get_processor_name(), threads.available_cpus()))
        threads.share_cpus(places.count(places[self.rank]))
        if not self.is_leader:
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115

    def _go_alone(self) -> None:
        """A forked child must not speak for its parent, so it is a team of one, which sends no messages."""
        self.rank = 0
        self.size = 1
        self.is_leader = True

    def meet(self, activity: str, value: Any = None) -> list[Any]:
        """Every rank's value. Each exchange starts here, so ranks that have parted ways fail instead of hanging."""
        if self.size == 1:
            return [value]
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(f"under MPI, only the main thread may train and save, but another one is {activity}")
        activities, values = zip(*self._world.allgather((activity, value)), strict=True)
        for rank, other in enumerate(activities):
            if other != activities[0]:
                raise RuntimeError(
                    f"every rank must make the same calls, but rank 0 is {activities[0]} and rank {rank} is {other}"
                )
        return list(values)

    def add_up(self, array: np.ndarray) -> None:
        for message in self._messages(array):
            self._world.Allreduce(MPI.IN_PLACE, message)

    def follow_leader(self, array: np.ndarray) -> None:
        for message in self._messages(array):
            self._world.Bcast(message)

    def _messages(self, array: np.ndarray) -> list[np.ndarray]:
        starts = range(0, len(array), MESSAGE_NUMBERS) if self.size > 1 else ()
        return [array[start : start + MESSAGE_NUMBERS] for start in starts]

    def _abort(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            self._report(kind, error, traceback)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            if self.size > 1:
                self._world.Abort(1)

    def _leave(self) -> None:
        """`sys.exit` passes by the exception hook."""
        try:
            if not MPI.Is_finalized():
                self.meet("exiting")
        except RuntimeError as error:
            self._abort(RuntimeError, error, None)
