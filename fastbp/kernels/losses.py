"""Losses, each computed together with its gradient. A loss is a weighted mean, Σ weight·term / Σ weight.

A term of weight 0 is left out, not multiplied, for padding may hold a NaN or a fill value whose square overflows.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastbp.kernels.copying import fill_zeros
from fastbp.kernels.softmax import shifted_exponentials
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.runtime.runner import Fault, report_fault
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import at_most, clip, exp, lane_sum, log, sigmoids, softplus, where
from fastbp.simd.memory import cast, is_null, lane_numbers, lanes, load, splat, store
from fastbp.simd.values import Static, Tile


class Outputs(NamedTuple):
    """Outputs z and their gradient, both (count, size), and this part's share of the loss."""

    z: Pointer
    gradient: Pointer
    count: Index
    size: int
    total: Pointer
    resumed: Index


class Weighting(NamedTuple):
    """Row i weighs rows[(first + i) // repeat], or 1 if that is null."""

    rows: Pointer
    first: Index
    repeat: int
    columns: Pointer  # a weight for each column
    total: Pointer  # what the sum is divided by; null if that is the number of terms
    terms: Index  # in the whole batch


@kernel
def divisor(weighting: Weighting) -> float:
    return float(weighting.terms) if is_null(weighting.total) else weighting.total[0]


def _loss_accesses(rows: Outputs, weighting: Weighting) -> Accesses:
    yield reads(rows.z, rows.count * rows.size)
    yield reads(weighting.rows, Along(rows.count, lambda row: row // weighting.repeat, weighting.first))
    yield reads(weighting.total, 1)
    yield writes(rows.gradient, rows.count * rows.size)
    yield writes(rows.total, 1, adding=rows.resumed)


@kernel
def row_weight(weighting: Weighting, row: int) -> float:
    return 1.0 if is_null(weighting.rows) else weighting.rows[(weighting.first + row) // weighting.repeat]


@kernel
def inverse(weight: float) -> float:
    """A batch with no weight has no loss and no gradient."""
    return 1 / weight if weight else 0.0


@kernel
def total_weight(weighting: Weighting, labels: Pointer, classes: int, rows: int, terms: int) -> None:
    """total = Σ row's weight · label's weight (unless `labels` is null) · `terms` in a row"""
    total = 0.0
    for i in range(rows):
        of_class = 1.0 if is_null(labels) else weighting.columns[min(max(int(labels[i]), 0), classes - 1)]
        total += row_weight(weighting, i) * of_class
    weighting.total[0] = total * terms


@footprint(total_weight)
def _(weighting: Weighting, labels: Pointer, classes: int, rows: Index, terms: int) -> Accesses:
    yield reads(weighting.rows, Along(rows, lambda row: row // weighting.repeat))
    yield reads(labels, rows)
    yield writes(weighting.total, 1)


@kernel
def smoothed_target(targets: Pointer, is_label: int, smoothing: float, row: int, j: int, size: int) -> Vector:
    if is_label:
        target = cast(lane_numbers(targets) + j == targets[row], targets)
    else:
        target = load(targets + (row * size + j), size - j)
    return target * (1 - smoothing) + smoothing / size


@kernel
def cross_entropy(
    rows: Outputs, targets: Pointer, is_label: int, smoothing: float, ceiling: float, weighting: Weighting
) -> None:
    """term = Σⱼ uⱼ·(log Σ exp z − zⱼ) and ∂z = softmax(z)·Σ u − u, where u = class weight · smoothed target.

    Targets are (count,) labels or (count, size) probabilities. A term over `ceiling` is reported as that.
    """
    size, total, share = rows.size, rows.total[0] if rows.resumed else 0.0, inverse(divisor(weighting))
    for i in range(rows.count):
        z, gradient = rows.z + i * size, rows.gradient + i * size
        weight = row_weight(weighting, i)
        if not weight:
            fill_zeros(gradient, size)
            continue
        largest, exponentials = shifted_exponentials(z, gradient, size)
        log_sum, mass, term = log(exponentials), splat(0, z), splat(0, z)
        for j in range(0, size, lanes(z)):
            u = smoothed_target(targets, is_label, smoothing, i, j, size) * load(weighting.columns + j, size - j)
            mass += u
            term += where(u == 0, u * log_sum, u * (log_sum - (load(z + j, size - j) - largest)))  # z may be −∞
        total += weight * (ceiling if lane_sum(term) > ceiling else lane_sum(term))
        softmax_scale = lane_sum(mass) / exponentials
        for j in range(0, size, lanes(z)):
            u = smoothed_target(targets, is_label, smoothing, i, j, size) * load(weighting.columns + j, size - j)
            store(gradient + j, (load(gradient + j, size - j) * softmax_scale - u) * (weight * share), size - j)
    rows.total[0] = total


@footprint(cross_entropy)
def _(
    rows: Outputs, targets: Pointer, is_label: int, smoothing: float, ceiling: float, weighting: Weighting
) -> Accesses:
    yield reads(targets, rows.count * (1 if is_label else rows.size))
    yield from _loss_accesses(rows, weighting)


@dataclass(frozen=True)
class Criterion(Static):
    """A loss on single numbers. `setting` is Huber's δ, the weight of positives, or a factor on the term alone."""

    name: str


SQUARED, ABSOLUTE, HUBER, LOGISTIC = map(Criterion, ("squared", "absolute", "huber", "logistic"))
GIVEN = Criterion("given")  # z is the term
# Those of scikit-learn.
HALF_SQUARED, CAPPED_LOGISTIC, POISSON = map(Criterion, ("half squared", "capped logistic", "poisson"))


@formula
def term_and_slope(criterion: Criterion, z: Vector, y: Vector, setting: Vector) -> tuple[Vector, Vector]:
    if criterion == GIVEN:
        return z, Tile.full(z.shape, 1, z.dtype)
    error = z - y
    if criterion == SQUARED:
        return error * error, 2 * error
    if criterion == ABSOLUTE:
        return abs(error), np.sign(error)
    if criterion == HUBER:
        slope = clip(error, -setting, setting)
        return slope * (error - 0.5 * slope), slope
    if criterion == HALF_SQUARED:
        return 0.5 * setting * error * error, error
    if criterion == POISSON:
        return where(y > 0, y * (log(y) - z), 0) - y + exp(z), exp(z) - y
    if criterion == CAPPED_LOGISTIC:
        return at_most(softplus(where(y > 0, -z, z)), -math.log(np.finfo(z.dtype).eps)), sigmoids(z)[0] - y
    yes, no = sigmoids(z)
    return setting * y * softplus(-z) + (1 - y) * softplus(z), (1 - y) * yes - setting * y * no


@kernel
def elementwise_loss(
    rows: Outputs,
    joined: int,
    targets: Pointer,
    criterion: Criterion,
    settings: Pointer,
    smoothing: float,
    weighting: Weighting,
) -> None:
    """term = column's weight · criterion(z, y), for targets y of (count, size) smoothed towards ½.

    It takes `joined` rows of the same weight as one, so the columns' settings and weights must repeat that often.
    """
    total, share = cast(splat(0, rows.z), rows.total), inverse(divisor(weighting))
    for i in range(0, rows.count, joined):
        weight, size = row_weight(weighting, i), min(joined, rows.count - i) * rows.size
        for j in range(0, size, lanes(targets)):
            at, n = i * rows.size + j, size - j
            y = load(targets + at, n) * (1 - smoothing) + smoothing / 2
            term, slope = term_and_slope(criterion, load(rows.z + at, n), y, load(settings + j, n))
            weights = load(weighting.columns + j, n) * weight
            total += cast(where(weights == 0, 0, term * weights), rows.total)
            store(rows.gradient + at, where(weights == 0, 0, slope * weights * share), n)
    rows.total[0] = lane_sum(total) + (rows.total[0] if rows.resumed else 0.0)


@footprint(elementwise_loss)
def _(rows: Outputs, joined: int, targets: Pointer, *settings: Any) -> Accesses:
    yield reads(targets, rows.count * rows.size)
    yield from _loss_accesses(rows, weighting=settings[-1])


@kernel
def settle_loss(totals: Pointer, stride: int, parts: int, weighting: Weighting, result: Pointer, fault: Fault) -> None:
    """result = (the mean loss, the total weight), from the parts' sums."""
    total = 0.0
    for part in range(parts):
        total += totals[part * stride]
    result[0] = total * inverse(divisor(weighting))
    result[1] = divisor(weighting)
    if not math.isfinite(result[0]):
        report_fault(fault)


@footprint(settle_loss)
def _(totals: Pointer, stride: int, parts: Index, weighting: Weighting, result: Pointer, fault: Fault) -> Accesses:
    yield reads(totals, Along(parts, stride))
    yield reads(weighting.total, 1)
    yield writes(result, 2)


@kernel
def add_losses(results: Pointer, factors: Pointer, count: int, result: Pointer, fault: Fault) -> None:
    """result = (Σ factor·mean, the largest total weight), from the results of several losses."""
    result[0] = result[1] = 0.0
    for number in range(count):
        result[0] += factors[number] * results[2 * number]
        result[1] = max(result[1], results[2 * number + 1])
    if not math.isfinite(result[0]):
        report_fault(fault)


@footprint(add_losses)
def _(results: Pointer, factors: Pointer, count: int, result: Pointer, fault: Fault) -> Accesses:
    yield reads(results, 2 * count)
    yield writes(result, 2)
