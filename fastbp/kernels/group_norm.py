"""Group normalisation, for x of (samples, pixels, channels): batch norm's passes, on one sample at a time.

Between the passes, the sums of a group's channels are joined.
"""

import math
from typing import NamedTuple

from fastbp.kernels.activations import Elementwise
from fastbp.kernels.batch_norm import PerChannel, gradient_sums, moments, scale_and_shift
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.memory import lanes, load, store


class Groups(NamedTuple):
    """`sums` is room for 2·channels + 1 numbers in float64, and `room` for 3·channels."""

    samples: Index
    pixels: int
    channels: int
    size: int  # channels in a group
    gamma: Pointer
    sums: Pointer
    room: Pointer


class Statistics(NamedTuple):
    """Of (samples, channels): the mean of each one's group, and 1 / √(variance + ε)."""

    centre: Pointer
    rescale: Pointer


@kernel
def group_norm(
    x: Pointer, groups: Groups, beta: Pointer, eps: float, f: Elementwise | None, y: Pointer, kept: Statistics
) -> None:
    """y = f((x − mean)·γ / √(variance + ε) + β), with the statistics of each group of each sample."""
    _, pixels, channels, size, gamma, sums, room = groups
    for n in range(groups.samples):
        start, rescale = n * pixels * channels, kept.rescale + n * channels
        affine = PerChannel(kept.centre + n * channels, room, room + channels)
        moments(x + start, sums, pixels, channels, 0)
        for first in range(0, channels, size):
            offset = variance = 0.0
            for c in range(first, first + size):
                offset += sums[c] - sums[first]
            mean = sums[first] + offset / size
            for c in range(first, first + size):
                variance += sums[channels + c] / pixels + (sums[c] - mean) * (sums[c] - mean)
            inverse = 1 / math.sqrt(abs(variance) / size + eps)
            for c in range(first, first + size):
                affine.centre[c], affine.scale[c], rescale[c] = mean, gamma[c] * inverse, inverse
                affine.shift[c] = beta[c] + (affine.centre[c] - mean) * affine.scale[c]  # with the centre's rounding
        scale_and_shift(x + start, affine, f, y + start, pixels, channels)


@footprint(group_norm)
def _(
    x: Pointer, groups: Groups, beta: Pointer, eps: float, f: Elementwise | None, y: Pointer, kept: Statistics
) -> Accesses:
    rows = groups.samples * groups.channels
    yield reads(x, rows * groups.pixels)
    yield from (reads(each, groups.channels) for each in (groups.gamma, beta))
    yield writes(y, rows * groups.pixels)
    yield from (writes(each, rows) for each in kept)


class Gradients(NamedTuple):
    """That of x, and each sample's share of the others."""

    x: Pointer
    gamma: Pointer
    beta: Pointer


@kernel
def group_norm_backward(delta: Pointer, x: Pointer, groups: Groups, kept: Statistics, out: Gradients) -> None:
    """∂x = (γδ − mean(γδ) − x̂·mean(γδ·x̂)) / √(variance + ε), ∂γ = Σ δ·x̂ and ∂β = Σ δ, with means over a group."""
    _, pixels, channels, size, gamma, sums, scale = groups
    slope, shift = scale + channels, scale + 2 * channels
    for n in range(groups.samples):
        start, centre = n * pixels * channels, kept.centre + n * channels
        gradient_sums(delta + start, x + start, centre, sums, pixels, channels, 0)
        for first in range(0, channels, size):
            inverse = kept.rescale[n * channels + first]
            plain = weighted = 0.0
            for c in range(first, first + size):
                plain += gamma[c] * sums[c]
                weighted += gamma[c] * sums[channels + c] * inverse
            for c in range(first, first + size):
                out.gamma[n * channels + c], out.beta[n * channels + c] = sums[channels + c] * inverse, sums[c]
                scale[c] = gamma[c] * inverse
                slope[c], shift[c] = weighted * inverse * inverse / (pixels * size), plain * inverse / (pixels * size)
        for i in range(pixels):
            for c in range(0, channels, lanes(x)):
                at, count = start + i * channels + c, channels - c
                pull = (load(x + at, count) - load(centre + c, count)) * load(slope + c, count) + load(shift + c, count)
                store(out.x + at, load(delta + at, count) * load(scale + c, count) - pull, count)


@footprint(group_norm_backward)
def _(delta: Pointer, x: Pointer, groups: Groups, kept: Statistics, out: Gradients) -> Accesses:
    rows = groups.samples * groups.channels
    yield from (reads(each, rows * groups.pixels) for each in (delta, x))
    yield from (reads(each, rows) for each in kept)
    yield reads(groups.gamma, groups.channels)
    yield writes(out.x, rows * groups.pixels)
    yield from (writes(each, rows) for each in (out.gamma, out.beta))
