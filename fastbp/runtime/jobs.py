"""How work is cut into parts. Results depend on the parts alone, never on which threads do them."""

from typing import NamedTuple

from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.memory import address_of
from fastbp.simd.system import atomic_add, call_address

MAX_WORDS = 64  # in one call's arguments
FIRST, STOP, PARTS, ENTRY, WORD_COUNT, DONE = range(6)  # where a `Job` lies among them


class Job(NamedTuple):
    """The first argument of a parallel kernel, which does the parts from `first` to `stop`, of `parts`."""

    first: int
    stop: int
    parts: int
    entry: int  # the address of the kernel's serial form
    word_count: int  # of all its arguments
    done: Pointer  # a count of the parts that are done, where `do_share` shares them out


@kernel
def is_last(job: Job) -> bool:
    """For a call that has done its parts: whether all the others are done too. It is true for one call only."""
    own = job.stop - job.first
    return own == job.parts or atomic_add(job.done, own) + own == job.parts


@kernel
def share(items: int, part: Index, parts: int) -> tuple[int, int]:
    """The first item and the number of items of one part."""
    first = items * part // parts
    return first, items * (part + 1) // parts - first


@kernel
def do_share(words: Pointer, worker: int, workers: int, done: Pointer, copy: Pointer) -> None:
    """Calls a parallel kernel, whose arguments are `words`, on one worker's parts. `copy` is room for those words."""
    for index in range(words[WORD_COUNT]):
        copy[index] = words[index]
    first, count = share(words[PARTS], worker, workers)
    copy[FIRST] = first
    copy[STOP] = first + count
    copy[DONE] = address_of(done)
    call_address(words[ENTRY], copy)
