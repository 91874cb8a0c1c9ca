"""Places a plan's buffers in one workspace. Buffers that are never wanted at the same time share memory."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np

from fastbp.runtime.plan import PART, START, Loop, Plan, PythonCall
from fastbp.runtime.symbols import WORKSPACE, Affine, Buffer, Reference, variable

ALIGNMENT = 64
SLACK = 320  # bytes after every buffer: the micro-kernel reads its last vectors whole, and ignores the extra lanes


def aligned_zeros(size: int, dtype: np.dtype) -> np.ndarray:
    room = np.zeros(size * dtype.itemsize + ALIGNMENT + SLACK, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    return room[start : start + size * dtype.itemsize].view(dtype)


@dataclass
class Use:
    """From when to when a buffer is wanted, in phases and in calls."""

    section: str
    loop: Loop | None  # None once a second loop has used it
    phases: list[float]
    calls: list[float]


def _references(plan: Plan) -> Iterator[tuple[str, int, Loop | None, int, Reference]]:
    phases = [(name, phase) for name, section in plan.sections.items() for phase in section]
    time = 0
    for number, (name, phase) in enumerate(phases):
        if isinstance(phase, PythonCall):
            yield from ((name, number, None, time, tensor.data) for tensor in phase.tensors)
            continue
        for loop in phase:
            for call in loop.calls:
                time += 1
                yield from ((name, number, loop, time, word) for word in call.words if isinstance(word, Reference))


def _uses(plan: Plan) -> dict[Buffer, Use]:
    uses: dict[Buffer, Use] = {}
    for section, phase, loop, time, reference in _references(plan):
        if isinstance(buffer := reference.base, Buffer):
            use = uses.setdefault(buffer, Use(section, loop, [phase, phase], [time, time]))
            kept = section != use.section
            use.phases[1], use.calls[1] = math.inf if kept else phase, time
            use.loop = loop if loop is use.loop and not kept else None
    return uses


def bypass_deliveries(plan: Plan) -> dict[Buffer, Reference]:
    """Where a delivery is a buffer's last use, drops it, so that the result is made in its target. Returns those."""
    homes = {}
    for source, target, loop, call in plan.deliveries:
        users = [user for _, _, user, _, reference in _references(plan) if reference.base is source.base]
        is_last = users[-1] is loop and loop.calls[-1] is call
        if isinstance(source.base, Buffer) and is_last and all(users):  # Python sees the workspace alone
            loop.calls.remove(call)
            homes[source.base] = target
    return homes


def _first_fit(requests: dict[Buffer, tuple[int, list[float]]]) -> tuple[dict[Buffer, int], int]:
    """Offsets for (size, lifetime) requests, largest first, and the room that they take."""
    placed: list[tuple[int, int, list[float]]] = []
    offsets = {}
    for buffer, (size, life) in sorted(requests.items(), key=lambda request: -request[1][0]):
        size, offset = (size + SLACK + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT, 0
        for start, stop, _ in sorted(p for p in placed if p[2][0] <= life[1] and life[0] <= p[2][1]):
            if start >= offset + size:
                break
            offset = max(offset, stop)
        offsets[buffer] = offset
        placed.append((offset, offset + size, life))
    return offsets, max((stop for _, stop, _ in placed), default=0)


def place(plan: Plan, elsewhere: Container[Buffer]) -> tuple[dict[Buffer, Affine], int]:
    """Each buffer's address, and the size of the workspace."""
    shared, private, shift = {}, {}, {}
    for buffer, use in _uses(plan).items():
        if buffer in elsewhere:
            continue
        if buffer.private:
            private[buffer], shift[buffer] = (buffer.size, use.calls), 0
        elif buffer.sample_size and use.loop and use.loop.chunk_limit:
            # A batch that lives within one loop over samples needs room for one chunk only, which stays in cache.
            private[buffer], shift[buffer] = (use.loop.chunk * buffer.sample_size, use.calls), -buffer.sample_size
        else:
            shared[buffer] = buffer.size, use.phases
    shared_offsets, shared_size = _first_fit(shared)
    private_offsets, private_size = _first_fit(private)
    offsets = {buffer: variable(WORKSPACE) + offset for buffer, offset in shared_offsets.items()}
    for buffer, offset in private_offsets.items():
        offsets[buffer] = variable(WORKSPACE) + PART * private_size + START * shift[buffer] + (shared_size + offset)
    return offsets, shared_size + plan.parts * private_size
