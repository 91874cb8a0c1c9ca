"""Gradients that the parts add up separately, each over its own samples."""

import numpy as np
from numpy.typing import DTypeLike

from fastbp.kernels import sums
from fastbp.runtime.plan import PART, Plan
from fastbp.runtime.symbols import Reference, Tensor

LINE = 16  # numbers that fill at least a cache line


def padded(size: int, multiple: int = LINE) -> int:
    return -(-size // multiple) * multiple


class Shares:
    """One array of `size` numbers for each part."""

    def __init__(self, plan: Plan, size: int, dtype: DTypeLike | None = None) -> None:
        self.plan, self.size, self.stride = plan, size, padded(size)
        self.data = plan.buffer(plan.parts * self.stride, dtype)
        self.own = self.data + PART * self.stride

    def add_up(self, parts: int, total: Reference) -> None:
        add_up(self.plan, self.data, self.stride, parts, total, self.size)


def add_up(plan: Plan, shares: Reference, stride: int, parts: int, total: Reference, size: int) -> None:
    """Sums the shares of the first `parts` parts, once the current phase is over."""
    block = plan.after(size, LINE)
    block.call(sums.sum_parts, shares + block.first, stride, parts, total + block.first, block.count)


def bias_gradient(plan: Plan, delta: Tensor, out: Reference) -> None:
    shares, block = Shares(plan, delta.channels, np.float64), plan.pixels(delta)
    block.call(sums.column_sums, block.of(delta), shares.own, block.count, delta.channels, block.resumed)
    shares.add_up(block.parts, out)
