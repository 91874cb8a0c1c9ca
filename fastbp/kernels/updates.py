"""The optimizers' passes over flat parameters, and the check that comes before them."""

import math
from typing import Any, NamedTuple

from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, updates, writes
from fastbp.runtime.runner import Fault, report_fault
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import at_least, lane_sum, sqrt
from fastbp.simd.memory import cast, is_null, lanes, load, load_like, one_line, splat, store, zeros

NORM_STRIDE = 8  # keeps the parts' sums in separate cache lines


class Average(NamedTuple):
    """A moving average of the weights."""

    values: Pointer  # or null, if there is none
    earlier: Pointer  # the number of updates that it has had
    decay: float


class Update(NamedTuple):
    """A stretch of parameters, a whole number of cache lines long, and what every optimizer needs for it."""

    weights: Pointer
    gradients: Pointer
    count: Index
    rate: Pointer
    rate_scale: float
    earlier: Pointer  # the number of updates that these parameters have had
    decay: float  # adds decay·w to the gradient
    clip_norm: float  # or 0
    squares: Pointer  # sums that add up to the squared norm of all gradients
    square_count: int
    average: Average

    @property
    def norm_terms(self) -> Along:
        return Along(self.square_count, NORM_STRIDE)


def _update_accesses(update: Update, *moments: Pointer) -> Accesses:
    yield reads(update.gradients, update.count)
    yield reads(update.earlier, 1)
    yield reads(update.squares, update.norm_terms)
    yield reads(update.average.earlier, 1)
    yield from (updates(each, update.count) for each in (update.weights, update.average.values, *moments))


@kernel
def squared_norm(gradients: Pointer, count: int, total: Pointer, resumed: int, fault: Fault) -> None:
    """total = Σ g², in float64, or that added to it. It is a fault if that is not finite."""
    line = zeros(one_line(gradients), gradients)
    squares = cast(line, total)
    for i in range(0, count, one_line(gradients).width):
        value = cast(load_like(line, gradients + i), total)
        squares += value * value
    total[0] = lane_sum(squares) + (total[0] if resumed else 0.0)
    if not math.isfinite(total[0]):
        report_fault(fault)


@footprint(squared_norm)
def _(gradients: Pointer, count: Index, total: Pointer, resumed: Index, fault: Fault) -> Accesses:
    yield reads(gradients, count)
    yield writes(total, 1, adding=resumed)


@kernel
def clip_factor(update: Update) -> Vector:
    squares = 0.0
    for index in range(update.square_count if update.clip_norm else 0):
        squares += update.squares[index * NORM_STRIDE]
    return splat(min(1.0, update.clip_norm / (math.sqrt(squares) + 1e-6)) if squares else 1.0, update.weights)


@formula
def weight_and_gradient(update: Update, i: Index, factor: Vector) -> tuple[Vector, Vector]:
    weight = load(update.weights + i)
    return weight, load(update.gradients + i) * factor + weight * update.decay


@kernel
def move_average(average: Average, i: int, w: Vector) -> None:
    """average = decay·average + (1 − decay)·w, in a form whose rounding has no bias. The first time, it copies."""
    if not is_null(average.values):
        store(average.values + i, w + (load(average.values + i) - w) * average.decay if average.earlier[0] else w)


@kernel
def set_weights(update: Update, i: int, w: Vector) -> None:
    store(update.weights + i, w)
    move_average(update.average, i, w)


@kernel
def follow(values: Pointer, average: Average, count: int) -> None:
    """Moves the average of numbers that no optimizer updates."""
    for i in range(0, count, lanes(values)):
        move_average(average, i, load(values + i))


@footprint(follow)
def _(values: Pointer, average: Average, count: Index) -> Accesses:
    yield reads(values, count)
    yield reads(average.earlier, 1)
    yield updates(average.values, count)


@kernel
def sgd(update: Update, velocity: Pointer, momentum: float, dampening: float, nesterov: int) -> None:
    """v = momentum·v + (1 − dampening)·g, then w −= rate·v, or rate·(g + momentum·v). `velocity` may be null."""
    factor, rate = clip_factor(update), update.rate[0] * update.rate_scale
    taken = 1 - dampening if update.earlier[0] else 1.0
    for i in range(0, update.count, lanes(update.weights)):
        w, g = weight_and_gradient(update, i, factor)
        if not is_null(velocity):
            v = load(velocity + i) * momentum + g * taken
            store(velocity + i, v)
            g = g + v * momentum if nesterov else v
        set_weights(update, i, w - g * rate)


@footprint(sgd)
def _(update: Update, velocity: Pointer, *settings: Any) -> Accesses:
    return _update_accesses(update, velocity)


@kernel
def adam(
    update: Update,
    first: Pointer,
    second: Pointer,
    beta1: float,
    beta2: float,
    eps: float,
    corrects_eps: int,
    shrink: float,
) -> None:
    """m and v average g and g²; w = w·(1 − rate·shrink) − rate·m̂ / (√v̂ + ε), with hats correcting their bias."""
    factor, t = clip_factor(update), float(update.earlier[0] + 1)
    root = math.sqrt(1 - beta2**t)
    own_rate = update.rate[0] * update.rate_scale
    rate, floor = own_rate * root / (1 - beta1**t), eps * (root if corrects_eps else 1)
    kept = 1 - own_rate * shrink
    for i in range(0, update.count, lanes(update.weights)):
        w, g = weight_and_gradient(update, i, factor)
        m, v = load(first + i) * beta1 + g * (1 - beta1), load(second + i) * beta2 + g * g * (1 - beta2)
        store(first + i, m)
        store(second + i, v)
        set_weights(update, i, w * kept - m * rate / (sqrt(v) + floor))


@footprint(adam)
def _(update: Update, first: Pointer, second: Pointer, *settings: Any) -> Accesses:
    return _update_accesses(update, first, second)


@kernel
def rmsprop(
    update: Update, second: Pointer, first: Pointer, velocity: Pointer, alpha: float, eps: float, momentum: float
) -> None:
    """v averages g², and m averages g unless `first` is null; w −= rate·g / (√(v − m²) + ε), through `velocity`."""
    factor, rate = clip_factor(update), update.rate[0] * update.rate_scale
    for i in range(0, update.count, lanes(update.weights)):
        w, g = weight_and_gradient(update, i, factor)
        v = load(second + i) * alpha + g * g * (1 - alpha)
        store(second + i, v)
        if not is_null(first):
            m = load(first + i) * alpha + g * (1 - alpha)
            store(first + i, m)
            v = at_least(v - m * m, 0)
        g = g / (sqrt(v) + eps)
        if not is_null(velocity):
            g += load(velocity + i) * momentum
            store(velocity + i, g)
        set_weights(update, i, w - g * rate)


@footprint(rmsprop)
def _(update: Update, second: Pointer, first: Pointer, velocity: Pointer, *settings: Any) -> Accesses:
    return _update_accesses(update, second, first, velocity)


@kernel
def add_penalty(
    weights: Pointer, gradients: Pointer, count: int, alpha: float, result: Pointer, total: Pointer, resumed: int
) -> None:
    """g += α·w / S and total = Σ w², or that added to it. S = result[1] is the batch's total weight."""
    squares, scale = cast(splat(0, weights), total), alpha / result[1] if result[1] else 0.0
    for i in range(0, count, lanes(weights)):
        w = load(weights + i)
        store(gradients + i, load(gradients + i) + w * scale)
        squares += cast(w * w, total)
    total[0] = lane_sum(squares) + (total[0] if resumed else 0.0)


@footprint(add_penalty)
def _(
    weights: Pointer, gradients: Pointer, count: Index, alpha: float, result: Pointer, total: Pointer, resumed: Index
) -> Accesses:
    yield reads(weights, count)
    yield reads(result + 1, 1)
    yield updates(gradients, count)
    yield writes(total, 1, adding=resumed)


@kernel
def settle_penalty(squares: Pointer, count: int, alpha: float, result: Pointer) -> None:
    """Adds α·Σ w² / 2S to the loss, result[0]."""
    for index in range(count if result[1] else 0):
        result[0] += 0.5 * alpha * squares[index * NORM_STRIDE] / result[1]


@footprint(settle_penalty)
def _(squares: Pointer, count: int, alpha: float, result: Pointer) -> Accesses:
    yield reads(squares, Along(count, NORM_STRIDE))
    yield updates(result, 2)
