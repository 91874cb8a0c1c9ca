"""Batch normalisation, y = (x − mean)·γ / √(variance + ε) + β, for x of (rows, channels).

Each pass gathers sums part by part, in float64, joins them in one small kernel, and then applies the result.
"""

import math
from typing import NamedTuple

from fastbp.kernels.activations import Elementwise, apply
from fastbp.runtime.compiler import kernel
from fastbp.runtime.runner import Fault, report_fault
from fastbp.simd.bridge import Pointer
from fastbp.simd.memory import cast, is_null, lanes, load, load_like, one_line, prefetch, store, zeros

BLOCK_ROWS = 64  # summed in the data's own type


class PerChannel(NamedTuple):
    """(x − centre)·scale + shift, with one of each for every channel."""

    centre: Pointer
    scale: Pointer
    shift: Pointer


class Norm(NamedTuple):
    channels: int
    eps: float
    gamma: Pointer
    beta: Pointer
    running_mean: Pointer
    running_variance: Pointer


class Sums(NamedTuple):
    """Part p's sums start at data + p·stride."""

    data: Pointer
    stride: int
    parts: int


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


@kernel
def settle(
    norm: Norm, sums: Sums, momentum: float, affine: PerChannel, rescale: Pointer, running: Pointer, fault: Fault
) -> None:
    """Makes `affine`, and rescale = 1 / √(variance + ε), from the parts' moments.

    `running` gets the next running means and variances. With no parts, the present ones are used instead.
    """
    for c in range(norm.channels):
        mean, variance = norm.running_mean[c] + 0.0, norm.running_variance[c] + 0.0  # as float64
        if sums.parts:
            rows = batch_mean = spread = 0.0
            for part in range(sums.parts):
                own = sums.data + part * sums.stride
                count, gap = own[2 * norm.channels], own[c] - batch_mean
                spread += own[norm.channels + c] + gap * gap * rows * count / (rows + count)
                rows += count
                batch_mean += gap * count / rows
            running[c] = mean + momentum * (batch_mean - mean)
            running[norm.channels + c] = variance + momentum * (spread / (rows - 1) - variance)
            if not math.isfinite(running[c] + running[norm.channels + c]):
                report_fault(fault)
            mean, variance = batch_mean, max(spread / rows, 0.0)
        inverse = 1 / math.sqrt(variance + norm.eps)
        rescale[c], affine.centre[c], affine.scale[c] = inverse, mean, norm.gamma[c] * inverse
        affine.shift[c] = norm.beta[c] + (affine.centre[c] - mean) * affine.scale[c]  # what rounding took from the mean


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


@kernel
def settle_gradients(
    sums: Sums, rescale: Pointer, per_row: float, pull: PerChannel, gamma: Pointer, beta: Pointer, channels: int
) -> None:
    """Writes ∂γ and ∂β unless they are null, and the mean's and the variance's `pull` on the input's gradient."""
    for c in range(channels):
        plain = weighted = 0.0
        for part in range(sums.parts):
            plain += sums.data[part * sums.stride + c]
            weighted += sums.data[part * sums.stride + channels + c]
        if not is_null(gamma):
            gamma[c] = weighted * rescale[c]
        if not is_null(beta):
            beta[c] = plain
        pull.scale[c], pull.shift[c] = weighted * per_row * rescale[c] * rescale[c], plain * per_row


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
