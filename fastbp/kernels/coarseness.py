"""Tells whether 16-bit integers are too coarse for a line, whose numbers `rounding.py` has copied.

Rounding is relative to a line's largest terms. That does harm where those count for little, as do a fill value under a
masked δ and a large feature under small weights. So a row of A is judged by its *signal*: the mean square of its
integers, each weighted by its term's *emphasis*, which is the sum of the squares that it meets in B.

A column of B cannot be judged by A, or one sample would change another's bits. It is too coarse if it has a *gap*: its
numbers fall into huge and tiny ones, with almost none between.
"""

from typing import NamedTuple

from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Pointer, Vector, formula
from fastbp.simd.functions import lane_sum, where
from fastbp.simd.memory import lanes, load, load_like, splat, zeros
from fastbp.simd.values import TileShape

LEAST_SIGNAL = 300**2  # which rounds about as much as bfloat16. Gaussian data has 1,270²
TINY, MIDDLING = 256, 2048
MOST_TINY = 32  # for each middling integer. After a ReLU and a batch norm, half of δ is tiny, and no harm comes of it


class Copied(NamedTuple):
    """Lines side by side: term k is the row of this shape at data + k·width, and times `scale` gives its integers."""

    shape: TileShape
    data: Pointer
    terms: int
    scale: Vector


@formula
def integers_of(lines: Copied, k: int) -> Vector:
    return load_like(lines.scale, lines.data + k * lines.shape.width) * lines.scale


@formula
def gap_vote(integers: Vector) -> Vector:
    """1 for a tiny one, −`MOST_TINY` for a middling one, and 0 for a zero or a large one."""
    size = abs(integers)
    return where(size < TINY, (size > 0).astype(size.dtype), (size < MIDDLING).astype(size.dtype) * -MOST_TINY)


@kernel
def add_emphasis(columns: Copied, emphasis: Pointer) -> Vector:
    """emphasis[k] += Σⱼ B[k, j]², in integers. Returns, for each column, a number that is positive if it has a gap."""
    votes = zeros(columns.shape, emphasis)
    for k in range(columns.terms):
        integers = integers_of(columns, k)
        emphasis[k] += lane_sum(integers * integers)
        votes += gap_vote(integers)
    return votes


@kernel
def shortfall_across(rows: Copied, emphasis: Pointer) -> Vector:
    """Σₖ (`LEAST_SIGNAL` − A[i, k]²)·emphasis[k] for each row, in integers. It is positive if the row is too coarse."""
    total = zeros(rows.shape, emphasis)
    for k in range(rows.terms):
        integers = integers_of(rows, k)
        total += (LEAST_SIGNAL - integers * integers) * emphasis[k]
    return total


@kernel
def shortfall_along(row: Pointer, terms: int, scale: Vector, emphasis: Pointer) -> float:
    """As `shortfall_across`, for one contiguous row of whole vectors."""
    total = splat(0, emphasis)
    for k in range(0, terms, lanes(row)):
        integers = load(row + k) * scale
        total += (LEAST_SIGNAL - integers * integers) * load(emphasis + k)
    return lane_sum(total)
