"""Places a plan's buffers in one workspace. Buffers that are never wanted at the same time share memory."""

import math
from collections import defaultdict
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
    first_loop: Loop | None = None  # if it is the only one to use it in its first phase
    last_loop: Loop | None = None  # and in its last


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
            use = uses.setdefault(buffer, Use(section, loop, [phase, phase], [time, time], loop, loop))
            is_kept = section != use.section  # a later section may run any number of times
            if phase == use.phases[0] and loop is not use.first_loop:
                use.first_loop = None
            if is_kept or phase > use.phases[1] or loop is not use.last_loop:
                use.last_loop = loop if phase > use.phases[1] and not is_kept else None
            use.phases[1] = math.inf if is_kept else phase
            use.calls[1] = time
            use.loop = loop if loop is use.loop and not is_kept else None
    return uses


def _successions(uses: dict[Buffer, Use]) -> dict[Buffer, Buffer]:
    """Batches that take another's place, sample by sample, in the loop that reads that for the last time.

    They are then written where the cache has just been reading, and need not be fetched first.
    """
    ending: defaultdict[tuple, list[Buffer]] = defaultdict(list)
    for buffer, use in uses.items():
        if buffer.sample_size and use.last_loop and use.last_loop.is_over_samples:
            ending[use.last_loop, buffer.sample_size].append(buffer)
    found = {}
    for buffer, use in uses.items():
        candidates = ending[use.first_loop, buffer.sample_size]
        if earlier := next((each for each in candidates if uses[each].calls[1] < use.calls[0]), None):
            candidates.remove(earlier)
            found[buffer] = earlier
    return found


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
            shared[buffer] = use
    founders = {buffer: buffer for buffer in shared}  # the first to lie in each one's place
    for buffer, earlier in _successions(shared).items():
        founders[buffer] = founders[earlier]
    lives = {first: (first.size, [shared[first].phases[0], shared[last].phases[1]]) for last, first in founders.items()}
    shared_offsets, shared_size = _first_fit(lives)
    private_offsets, private_size = _first_fit(private)
    offsets = {buffer: variable(WORKSPACE) + shared_offsets[founder] for buffer, founder in founders.items()}
    for buffer, offset in private_offsets.items():
        offsets[buffer] = variable(WORKSPACE) + PART * private_size + START * shift[buffer] + (shared_size + offset)
    return offsets, shared_size + parts * private_size
