"""Places a plan's buffers in one workspace. Buffers that are never wanted at the same time share memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastbp.runtime.loops import Loop, PythonCall, Sections
from fastbp.runtime.plan import PART, START
from fastbp.runtime.symbols import WORKSPACE, Affine, Buffer, Reference, variable

ALIGNMENT = 64
SLACK = 320  # bytes after every buffer: the micro-kernel reads its last vectors whole, and ignores the extra lanes
MOST_SHARING = 256  # buffers in one stretch of memory: each is compared with the others, so time grows as the square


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


def _references(sections: Sections) -> Iterator[tuple[str, int, Loop | None, int, Reference]]:
    phases = [(name, phase) for name, section in sections.items() for phase in section]
    time = 0
    for number, (name, phase) in enumerate(phases):
        if isinstance(phase, PythonCall):
            yield from ((name, number, None, time, tensor.data) for tensor in phase.tensors)
            continue
        for loop in phase:
            for call in loop.calls:
                time += 1
                yield from ((name, number, loop, time, word) for word in call.words if isinstance(word, Reference))


def _uses(sections: Sections) -> dict[Buffer, Use]:
    uses: dict[Buffer, Use] = {}
    for section, phase, loop, time, reference in _references(sections):
        if isinstance(buffer := reference.base, Buffer) and not buffer.home:
            use = uses.setdefault(buffer, Use(section, loop, [phase, phase], [time, time]))
            is_kept = section != use.section  # a later section may run any number of times
            use.phases[1] = math.inf if is_kept else phase
            use.calls[1] = time
            use.loop = loop if loop is use.loop and not is_kept else None
    return uses


def _first_fit(requests: dict[Buffer, tuple[int, list[float]]]) -> tuple[dict[Buffer, int], int]:
    """Offsets for (size, lifetime) requests, largest first, and the room that they take."""
    placed: list[tuple[int, int, list[float]]] = []
    offsets = {}
    floor = room = 0
    for buffer, (size, life) in sorted(requests.items(), key=lambda request: -request[1][0]):
        if len(placed) == MOST_SHARING:
            placed, floor = [], room
        size, offset = (size + SLACK + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT, floor
        for start, stop, _ in sorted(p for p in placed if p[2][0] <= life[1] and life[0] <= p[2][1]):
            if start >= offset + size:
                break
            offset = max(offset, stop)
        offsets[buffer] = offset
        placed.append((offset, offset + size, life))
        room = max(room, offset + size)
    return offsets, room


def place(sections: Sections, parts: int) -> tuple[dict[Buffer, Affine], int]:
    """Each buffer's address, and the size of the workspace."""
    shared, private, shift = {}, {}, {}
    for buffer, use in _uses(sections).items():
        if buffer.private:
            private[buffer], shift[buffer] = (buffer.size, use.calls), 0
        elif buffer.sample_size and use.loop and use.loop.is_over_samples:
            # A batch that lives within one loop over samples needs room for one chunk only, which stays in cache.
            private[buffer], shift[buffer] = (use.loop.chunk * buffer.sample_size, use.calls), -buffer.sample_size
        else:
            shared[buffer] = buffer.size, use.phases
    shared_offsets, shared_size = _first_fit(shared)
    private_offsets, private_size = _first_fit(private)
    offsets = {buffer: variable(WORKSPACE) + offset for buffer, offset in shared_offsets.items()}
    for buffer, offset in private_offsets.items():
        offsets[buffer] = variable(WORKSPACE) + PART * private_size + START * shift[buffer] + (shared_size + offset)
    return offsets, shared_size + parts * private_size
