"""A guard for the calls of a hand-written loop, which build on one another, among several threads."""

import threading


class Handover:
    """Notices when a thread comes back for something that another thread has replaced in the meantime."""

    def __init__(self, what: str) -> None:
        self.owner: int | None = None  # the thread that left it, until anyone has made use of it
        self._what, self._displaced = what, set[int]()

    def replace(self) -> None:
        if self.owner:
            self._displaced.add(self.owner)
        self._displaced.discard(threading.get_ident())
        self.owner = None

    def leave(self) -> None:
        self.replace()
        self.owner = threading.get_ident()

    def check(self) -> None:
        if threading.get_ident() in self._displaced:
            self._displaced.discard(threading.get_ident())
            raise RuntimeError(
                f"another thread has replaced this thread's {self._what}: give each thread a network of its own, "
                "or hold one lock from forward to optimizer.step"
            )

    def collect(self) -> None:
        self.check()
        self.owner = None
