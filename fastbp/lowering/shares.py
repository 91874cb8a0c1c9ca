"""Gradients that the parts add up separately, each over its own samples."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from fastbp.kernels import sums
from fastbp.lowering.thresholds import LINE
from fastbp.runtime.plan import PART, Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.bridge import Index


def padded(size: int, multiple: int = LINE) -> int:
    return -(-size // multiple) * multiple


def odd_lines(size: int) -> int:
    """At least this size, such that rows so far apart fall in different cache sets."""
    return (math.ceil(size / LINE) | 1) * LINE


class Shares:
    """One array of `size` numbers for each part."""

    def __init__(self, plan: Plan, size: int, dtype: DTypeLike | None = None) -> None:
        self.plan, self.size, self.stride = plan, size, padded(size)
        self.data = plan.buffer(plan.parts * self.stride, dtype)
        self.own = self.data + PART * self.stride

    def add_up(self, parts: Index, total: Reference) -> None:
        add_up(self.plan, self.data, self.stride, parts, total, self.size)


def add_up(plan: Plan, shares: Reference, stride: int, parts: Index, total: Reference, size: int) -> None:
    """Sums the shares of the first `parts` parts."""
    block = plan.split(size, LINE)
    block.call(sums.sum_parts, shares + block.first, stride, parts, total + block.first, block.count)


def rows_in_whole_lines(channels: int) -> int:
    return LINE // math.gcd(LINE, channels)


def bias_gradient(plan: Plan, delta: Tensor, out: Reference) -> None:
    channels, joined = delta.channels, rows_in_whole_lines(delta.channels)
    # Short rows go several at a time. Their totals lie end to end, as if they were those of more parts.
    joined = joined if channels < LINE and delta.pixels % joined == 0 else 1
    rows = delta.reshape((delta.pixels // joined, joined * channels))
    shares, block = Shares(plan, rows.channels, np.float64), plan.pixels(rows)
    block.call(sums.column_sums, block.of(rows), shares.own, block.count, rows.channels, block.resumed)
    add_up(plan, shares.data, shares.stride // joined, block.parts * joined, out, channels)


def share_of_planes(planes: int, rows: int, grain: int, part: int, parts: int) -> Iterator[tuple[range, range]]:
    """One part's stretch of the rows of all planes, in grains, as up to three boxes of (planes, rows)."""
    grains = -(-rows // grain)
    start, stop = (planes * grains * number // parts for number in (part, part + 1))
    while start < stop:
        plane, first = divmod(start, grains)
        count = min(grains - first, stop - start)
        height = (stop - start) // grains if count == grains else 1
        yield range(plane, plane + height), range(first * grain, min(rows, (first + count) * grain))
        start += height * count
