"""The memory that programs run in."""

import threading

import numpy as np

from fastbp.runtime import layout
from fastbp.runtime.symbols import address

NO_MEMORY = np.empty(0, np.uint8)


class Workspace:
    """It grows to the largest program, and serves one run at a time."""

    def __init__(self) -> None:
        self.memory, self.address, self.size = NO_MEMORY, 0, 0

    def reserve(self, size: int) -> int:
        """Returns the address of at least this many bytes."""
        if size > self.size:
            self.size, self.memory = 0, NO_MEMORY  # the old block goes before the new one comes
            self.memory = layout.aligned_zeros(size, np.dtype(np.uint8))
            self.address, self.size = address(self.memory), size
        return self.address


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.workspace = Workspace()  # for programs that belong to no network


this_thread = _ThisThread()
