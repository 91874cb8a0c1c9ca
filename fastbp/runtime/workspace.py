"""The memory that programs run in."""

import threading

import numpy as np

from fastbp.runtime import layout
from fastbp.runtime.symbols import address

NO_MEMORY = np.empty(0, np.uint8)


class Workspace:
    """It grows to the largest program, and serves one run at a time.

    It never shrinks, even when it fails to grow: a program that has run in it once may use `address` unchecked.
    """

    def __init__(self) -> None:
        self.memory, self.address, self.size = NO_MEMORY, 0, 0

    def reserve(self, size: int) -> int:
        """Returns the address of at least this many bytes."""
        if size > self.size:
            memory = layout.aligned_zeros(size, np.dtype(np.uint8))  # untouched, it takes no room beside the old block
            vars(self).update(memory=memory, address=address(memory), size=size)  # at once, in case of Ctrl-C
        return self.address


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.workspace = Workspace()  # for programs that belong to no network


this_thread = _ThisThread()
