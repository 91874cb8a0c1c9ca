"""Which batch sizes share one plan, and in how many parts it works.

Both follow from the batch size, the job and the thread setting alone, so earlier calls never change a result's bits.
"""

from functools import lru_cache
from typing import NamedTuple

from fastbp.runtime import threads

PART_WORK = 200_000  # multiply-adds that repay one more thread
WEIGHT_WORK = 4  # reading a weight takes as long as this many multiply-adds, however small the batch
ELEMENT_WORK = 8  # and moving one number as long as this many
LIGHT_WORK = 2**24  # under this, planning takes as long as dozens of runs, so a plan serves a fourfold range
FEW_SAMPLES = 16  # but not up to so many, where the best algorithm changes at every doubling
HEAVY_WORK = 2**26  # over this, memory and tiles matter more, so a plan has room for a quarter more samples at most
MOST_UNEVEN = 1.13  # the busiest part's items over the mean, up to which they count as shared evenly


def parts_for(work: float, most: int | None = None) -> int:
    return max(1, min(most or threads.get_num_threads(), int(work // PART_WORK)))


class Sizing(NamedTuple):
    """A plan for this serves batches of `least` to `most` samples."""

    least: int
    most: int
    parts: int
    by_samples: bool  # whether samples share out evenly; if not, each call shares out its own rows

    @staticmethod
    def exactly(batch: int, parts: int) -> Sizing:
        return Sizing(batch, batch, parts, shares_evenly(batch, parts))


class Cost(NamedTuple):
    """Roughly, the multiply-adds of a job."""

    per_sample: int
    least: int = 0

    def of(self, batch: int) -> int:
        return max(batch * self.per_sample, self.least)

    def sizing(self, batch: int, thread_count: int | None = None) -> Sizing:
        return _sizing(self, batch, thread_count or threads.get_num_threads(), PART_WORK)


@lru_cache(maxsize=256)
def _sizing(cost: Cost, batch: int, thread_count: int, _part_work: int) -> Sizing:
    """It takes all that the result depends on, for the sake of the cache."""
    bits = (batch - 1).bit_length()
    power_of_two = 1 << bits
    power_of_four = 1 << (bits + bits % 2)
    if power_of_two * cost.per_sample > HEAVY_WORK:
        width = max(1, power_of_two // 8)
        most = usual = -(-batch // width) * width
        below = most - width
    elif batch > FEW_SAMPLES and cost.of(power_of_four) < LIGHT_WORK:
        below, usual, most = power_of_four // 4, power_of_two, power_of_four
    else:
        below, usual, most = power_of_two // 2, power_of_two, power_of_two
    parts = parts_for(cost.of(usual), thread_count)
    return Sizing(below + 1, most, parts, shares_evenly(batch, parts))


def shares_evenly(items: int, parts: int) -> bool:
    return -(-items // parts) * parts <= MOST_UNEVEN * items
