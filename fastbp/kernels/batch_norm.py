"""Batch normalisation, y = (x − mean)·γ / √(variance + ε) + β, for x of (rows, channels).

Each pass gathers sums part by part, in float64, joins them in one small kernel, and then applies the result.
"""

from typing import NamedTuple

import numpy as np

from fastbp.kernels.activations import Elementwise, apply
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.runtime.runner import Fault, report_fault
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import any_lane, at_least, sqrt
from fastbp.simd.memory import cast, is_null, lanes, load, load_like, one_line, prefetch, splat, store, zeros

BLOCK_ROWS = 64  # summed in the data's own type


class PerChannel(NamedTuple):
    """(x − centre)·scale + shift, with one of each for every channel."""

    centre: Pointer
    scale: Pointer
    shift: Pointer


class Norm(NamedTuple):
    eps: float
    momentum: float
    gamma: Pointer
    beta: Pointer
    running_mean: Pointer
    running_variance: Pointer


class Running(NamedTuple):
    """The running statistics of each channel."""

    mean: Pointer
    variance: Pointer


class PartSums(NamedTuple):
    """Part p's sums start at data + p·stride."""

    data: Pointer
    stride: int
    parts: Index


@kernel
def moments(x: Pointer, sums: Pointer, rows: int, channels: int, resumed: int) -> None:
    """Merges rows into sums = (mean of each channel, Σ (x − mean)² of each, number of rows), by Chan's formula."""
    shape = one_line(x)
    seen = sums[2 * channels] if resumed else 0.0
    for top in range(0, rows, BLOCK_ROWS):
        count = min(BLOCK_ROWS, rows - top)
        per_row, weight = 1 / count, count / (seen + count)
        for c in range(0, channels, shape.width):
            total = squares = zeros(shape, x)
            # Distances from the first row keep their digits even where the mean is far from zero.
            origin = load_like(total, x + (top * channels + c), channels - c)
            for i in range(top + 1, top + count):
                distance = load_like(total, x + (i * channels + c), channels - c) - origin
                total, squares = total + distance, squares + distance * distance
            offset = cast(total, sums) * per_row
            mean, spread = cast(origin, sums) + offset, cast(squares, sums) - offset * offset * count
            if seen:
                earlier = load_like(mean, sums + c, channels - c)
                spread += load_like(mean, sums + (channels + c), channels - c)
                spread += (mean - earlier) * (mean - earlier) * (seen * weight)
                mean = earlier + (mean - earlier) * weight
            store(sums + c, mean, channels - c)
            store(sums + (channels + c), spread, channels - c)
        seen += count
    sums[2 * channels] = seen


@footprint(moments)
def _(x: Pointer, sums: Pointer, rows: Index, channels: int, resumed: Index) -> Accesses:
    yield reads(x, rows * channels)
    yield writes(sums, 2 * channels + 1, adding=resumed)


class Channels(NamedTuple):
    """`count` channels from channel `first` on, of `total`."""

    first: Index
    count: Index
    total: int

    @property
    def along(self) -> Along:
        return Along(self.count, 1, self.first)


@formula
def load_wide(pointer: Pointer, like: Pointer, count: Index) -> Vector:
    """In float64, as many numbers as fill a vector of the type of `like`."""
    return load_like(splat(0, like), pointer, count).astype(np.float64)


@kernel
def merged(sums: PartSums, c: int, count: int, channels: int, like: Pointer) -> tuple[Vector, Vector, float]:
    """The mean and Σ (x − mean)² over all parts, for a vector of channels from c on, and the number of rows."""
    origin = load_wide(sums.data + c, like, count)
    offset = spread = cast(splat(0, like), sums.data)
    rows = 0.0
    for part in range(sums.parts):
        own = sums.data + part * sums.stride
        offset += (load_wide(own + c, like, count) - origin) * own[2 * channels]
        rows += own[2 * channels]
    mean = origin + offset / rows
    for part in range(sums.parts):
        own = sums.data + part * sums.stride
        gap = load_wide(own + c, like, count) - mean
        spread += load_wide(own + (channels + c), like, count) + gap * gap * own[2 * channels]
    return mean, spread, rows


@kernel
def settle(
    norm: Norm, sums: PartSums, own: Channels, affine: PerChannel, rescale: Pointer, running: Running, fault: Fault
) -> None:
    """Makes `affine`, and rescale = 1 / √(variance + ε), from the parts' moments.

    `running` gets the next running means and variances. With no parts, the present ones are used instead.
    """
    like = norm.gamma
    for c in range(own.first, own.first + own.count, lanes(like)):
        n = own.first + own.count - c
        mean = load_wide(norm.running_mean + c, like, n)
        variance = load_wide(norm.running_variance + c, like, n)
        if sums.parts:
            batch_mean, spread, rows = merged(sums, c, n, own.total, like)
            next_mean = cast(mean + (batch_mean - mean) * norm.momentum, like)
            next_variance = cast(variance + (spread / (rows - 1) - variance) * norm.momentum, like)
            store(running.mean + c, next_mean, n)
            store(running.variance + c, next_variance, n)
            if any_lane(next_mean * 0 + next_variance * 0 != 0):  # NaN, unless both are finite
                report_fault(fault)
            mean, variance = batch_mean, at_least(spread / rows, 0)
        inverse = 1 / sqrt(variance + norm.eps)
        centre = cast(mean, like)
        scale = cast(load_wide(norm.gamma + c, like, n) * inverse, like)
        rounding = cast(centre, rescale) - mean
        store(rescale + c, inverse, n)
        store(affine.centre + c, centre, n)
        store(affine.scale + c, scale, n)
        store(affine.shift + c, load_wide(norm.beta + c, like, n) + rounding * scale, n)


@footprint(settle)
def _(
    norm: Norm, sums: PartSums, own: Channels, affine: PerChannel, rescale: Pointer, running: Running, fault: Fault
) -> Accesses:
    yield from (reads(each, own.along) for each in (norm.gamma, norm.beta, norm.running_mean, norm.running_variance))
    yield reads(sums.data, Along(sums.parts, sums.stride), 2 * own.total + 1)
    yield from (writes(each, own.along) for each in (*affine, rescale, *(running if sums.parts else ())))


@kernel
def scale_and_shift(
    x: Pointer, affine: PerChannel, f: Elementwise | None, y: Pointer, rows: int, channels: int
) -> None:
    """y = f((x − centre)·scale + shift)"""
    for i in range(rows):
        for c in range(0, channels, lanes(x)):
            at, n = i * channels + c, channels - c
            centred = load(x + at, n) - load(affine.centre + c, n)
            store(y + at, apply(f, centred * load(affine.scale + c, n) + load(affine.shift + c, n)), n)


@footprint(scale_and_shift)
def _(x: Pointer, affine: PerChannel, f: Elementwise | None, y: Pointer, rows: Index, channels: int) -> Accesses:
    yield from (reads(each, channels) for each in affine)
    yield reads(x, rows * channels)
    yield writes(y, rows * channels)


@kernel
def gradient_sums(
    delta: Pointer, x: Pointer, centre: Pointer, sums: Pointer, rows: int, channels: int, resumed: int
) -> None:
    """Adds rows to sums = (Σ δ of each channel, Σ δ·(x − centre) of each)."""
    shape = one_line(x)
    for top in range(0, rows, BLOCK_ROWS):
        ahead = x + (top + BLOCK_ROWS) * channels  # x comes from memory, and reads down the columns are not foreseen
        for c in range(0, channels, shape.width):
            plain = weighted = zeros(shape, x)
            origin, n = load_like(plain, centre + c, channels - c), channels - c
            for i in range(top, min(top + BLOCK_ROWS, rows)):
                value = load_like(plain, delta + (i * channels + c), n)
                prefetch(ahead)
                ahead += shape.width
                plain += value
                weighted += value * (load_like(plain, x + (i * channels + c), n) - origin)
            first, second = cast(plain, sums), cast(weighted, sums)
            if resumed or top:
                first += load_like(first, sums + c, n)
                second += load_like(first, sums + (channels + c), n)
            store(sums + c, first, n)
            store(sums + (channels + c), second, n)


@footprint(gradient_sums)
def _(
    delta: Pointer, x: Pointer, centre: Pointer, sums: Pointer, rows: Index, channels: int, resumed: Index
) -> Accesses:
    yield from (reads(each, rows * channels) for each in (delta, x))
    yield reads(centre, channels)
    yield writes(sums, 2 * channels, adding=resumed)


@kernel
def settle_gradients(
    sums: PartSums, own: Channels, rescale: Pointer, rows: int, pull: PerChannel, gamma: Pointer, beta: Pointer
) -> None:
    """Writes ∂γ and ∂β unless they are null, and the mean's and the variance's `pull` on the input's gradient.

    Those are the statistics of this many `rows`, or of none if they are fixed.
    """
    per_row = 1 / rows if rows else 0.0
    for c in range(own.first, own.first + own.count, lanes(gamma)):
        n = own.first + own.count - c
        plain = weighted = cast(splat(0, gamma), sums.data)
        for part in range(sums.parts):
            plain += load_wide(sums.data + (part * sums.stride + c), gamma, n)
            weighted += load_wide(sums.data + (part * sums.stride + own.total + c), gamma, n)
        inverse = load_wide(rescale + c, gamma, n)
        if not is_null(gamma):
            store(gamma + c, weighted * inverse, n)
        if not is_null(beta):
            store(beta + c, plain, n)
        store(pull.scale + c, weighted * per_row * inverse * inverse, n)
        store(pull.shift + c, plain * per_row, n)


@footprint(settle_gradients)
def _(
    sums: PartSums, own: Channels, rescale: Pointer, rows: Index, pull: PerChannel, gamma: Pointer, beta: Pointer
) -> Accesses:
    yield reads(sums.data, Along(sums.parts, sums.stride), 2 * own.total)
    yield reads(rescale, own.along)
    yield from (writes(each, own.along) for each in (pull.scale, pull.shift, gamma, beta))


@kernel
def input_gradient(
    delta: Pointer, x: Pointer, scale: Pointer, pull: PerChannel, out: Pointer, rows: int, channels: int
) -> None:
    """∂x = (δ − pull(x))·scale"""
    for i in range(rows):
        for c in range(0, channels, lanes(x)):
            at, n = i * channels + c, channels - c
            pulled = (load(x + at, n) - load(pull.centre + c, n)) * load(pull.scale + c, n) + load(pull.shift + c, n)
            store(out + at, (load(delta + at, n) - pulled) * load(scale + c, n), n)


@footprint(input_gradient)
def _(
    delta: Pointer, x: Pointer, scale: Pointer, pull: PerChannel, out: Pointer, rows: Index, channels: int
) -> Accesses:
    yield from (reads(each, channels) for each in (scale, *pull))
    yield from (reads(each, rows * channels) for each in (delta, x))
    yield writes(out, rows * channels)
