"""Workers that trade parts make each call once, and each part's calls in order."""

import os
import threading

import numba
import numpy as np
import pytest

from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import footprint, updates, writes
from fastbp.runtime.plan import PART, Plan
from fastbp.runtime.program import Program
from fastbp.runtime.sizing import Sizing
from fastbp.runtime.symbols import reference
from fastbp.runtime.waiting import THREAD_ID_ADDRESS
from fastbp.runtime.workspace import Workspace
from fastbp.simd.system import call_address, pause

ITEMS = 50  # of each part


@kernel
def sign(entry, count, slow_thread, thread_id_address):
    """entry = (how many calls its part has made before, the thread that made this one)"""
    thread = call_address(thread_id_address)
    for _ in range(600 if thread == slow_thread else 300):
        pause()
    entry[0], entry[1] = count[0], thread
    count[0] += 1


@footprint(sign)
def _(entry, count, *_):
    return writes(entry, 2), updates(count, 1)


@pytest.mark.skipif(min(os.cpu_count(), numba.config.NUMBA_NUM_THREADS) < 2, reason="it takes two to trade")
@pytest.mark.parametrize("parts", [2, 5])
def test_a_slow_thread_trades_its_part(parts):
    entries, counts = np.zeros((parts, ITEMS, 2), np.int64), np.zeros((parts, 16), np.int64)
    plan = Plan(Sizing.exactly(1, parts), np.float32)
    block = plan.split(parts * ITEMS, chunk=1)
    pointers = reference(entries) + 2 * block.first, reference(counts) + 16 * PART
    block.call(sign, *pointers, threading.get_native_id(), THREAD_ID_ADDRESS, flops=1e9)
    program, trades = Program(plan), 0
    for _ in range(20_000):  # on a busy machine, the other thread seldom comes in time
        counts[:] = 0
        program.run(Workspace(), 1, {})
        assert (entries[:, :, 0] == np.arange(ITEMS)).all()
        assert (counts[:, 0] == ITEMS).all()
        trades += (entries[:, 0, 1] != entries[:, -1, 1]).any()
        if trades == 5:
            break
    assert trades
