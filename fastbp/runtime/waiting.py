"""What threads in compiled code ask of the system: who they are, and to wait without holding a core."""

import ctypes
import sys
from typing import Any

from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Index
from fastbp.simd.system import call_address, pause

SPINS = 400  # about 10 µs, before a waiting thread offers its core to others


def c_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


if sys.platform == "win32":
    YIELD_ADDRESS = c_address(ctypes.windll.kernel32.SwitchToThread)
else:
    YIELD_ADDRESS = c_address(ctypes.CDLL(None).sched_yield)
THREAD_ID_ADDRESS = c_address(ctypes.pythonapi.PyThread_get_thread_native_id)


@kernel
def wait_a_moment(waits: int, yield_address: Index) -> int:
    """One turn of a waiting loop that has taken `waits` turns. Returns one more."""
    if waits < SPINS:
        pause()
    else:
        call_address(yield_address)
    return waits + 1
