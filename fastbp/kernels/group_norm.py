"""Group normalisation, for x of (samples, pixels, channels): batch norm's passes, with statistics for each sample.

So that a small batch keeps many cores busy, a sample may be cut into equal *pieces* of pixels. Each pass gathers sums
piece by piece, joins those of a sample's pieces and of a group's channels, and then applies the result.
"""

import math
from typing import NamedTuple

from fastbp.kernels.activations import Elementwise
from fastbp.kernels.batch_norm import PerChannel, gradient_sums, moments, scale_and_shift
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Access, Accesses, Along, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.memory import lanes, load, store


class Pieces(NamedTuple):
    """`count` pieces of (pixels, channels) from piece `first` on. Each has 2·channels + 1 sums, in float64."""

    first: Index
    count: Index
    per_sample: int
    pixels: int
    channels: int

    def of_images(self) -> tuple[Along, int]:
        return Along(self.count, self.pixels * self.channels, self.first), self.pixels * self.channels

    def of_sums(self, used: int) -> tuple[Along, int]:
        return Along(self.count, 2 * self.channels + 1, self.first), used

    def reading(self, per_sample: Pointer) -> Access:
        """An array of (samples, channels)."""
        starts = Along(self.count, lambda pieces: pieces[:, None] // self.per_sample * self.channels, self.first)
        return reads(per_sample, starts, self.channels)


class Groups(NamedTuple):
    samples: Index
    pieces: int  # of a sample
    pixels: int  # of a piece
    channels: int
    size: int  # channels in a group
    gamma: Pointer

    def reading(self, sums: Pointer) -> Access:
        return reads(sums, Along(self.samples * self.pieces, 2 * self.channels + 1), 2 * self.channels)


@kernel
def for_piece(numbers: PerChannel, pieces: Pieces, piece: int) -> PerChannel:
    """From arrays of (samples, channels)."""
    start = piece // pieces.per_sample * pieces.channels
    return PerChannel(numbers.centre + start, numbers.scale + start, numbers.shift + start)


@kernel
def piece_moments(x: Pointer, sums: Pointer, pieces: Pieces) -> None:
    """sums[piece] = (the mean of each channel, Σ (x − mean)² of each, the number of pixels)"""
    first, count, _, pixels, channels = pieces
    for piece in range(first, first + count):
        moments(x + piece * pixels * channels, sums + piece * (2 * channels + 1), pixels, channels, 0)


@footprint(piece_moments)
def _(x: Pointer, sums: Pointer, pieces: Pieces) -> Accesses:
    yield reads(x, *pieces.of_images())
    yield writes(sums, *pieces.of_sums(2 * pieces.channels + 1))


@kernel
def settle_groups(
    sums: Pointer, groups: Groups, beta: Pointer, eps: float, affine: PerChannel, rescale: Pointer
) -> None:
    """Makes `affine` and rescale = 1 / √(variance + ε), of (samples, channels), from the moments of each group."""
    _, pieces, pixels, channels, size, gamma = groups
    stride = 2 * channels + 1
    for n in range(groups.samples):
        for first in range(0, channels, size):
            own = sums + (n * pieces * stride + first)
            offset = variance = 0.0
            for piece in range(pieces):
                for c in range(size):
                    offset += own[piece * stride + c] - own[0]
            mean = own[0] + offset / (pieces * size)
            for piece in range(pieces):
                for c in range(size):
                    gap = own[piece * stride + c] - mean
                    variance += own[piece * stride + channels + c] / pixels + gap * gap
            inverse = 1 / math.sqrt(abs(variance) / (pieces * size) + eps)
            for c in range(first, first + size):
                at = n * channels + c
                affine.centre[at], affine.scale[at], rescale[at] = mean, gamma[c] * inverse, inverse
                affine.shift[at] = beta[c] + (affine.centre[at] - mean) * affine.scale[at]  # with the centre's rounding


@footprint(settle_groups)
def _(sums: Pointer, groups: Groups, beta: Pointer, eps: float, affine: PerChannel, rescale: Pointer) -> Accesses:
    yield groups.reading(sums)
    yield from (reads(each, groups.channels) for each in (groups.gamma, beta))
    yield from (writes(each, groups.samples * groups.channels) for each in (*affine, rescale))


@kernel
def group_norm(x: Pointer, affine: PerChannel, f: Elementwise | None, y: Pointer, pieces: Pieces) -> None:
    """y = f((x − centre)·scale + shift), with those of each sample."""
    first, count, _, pixels, channels = pieces
    for piece in range(first, first + count):
        start = piece * pixels * channels
        scale_and_shift(x + start, for_piece(affine, pieces, piece), f, y + start, pixels, channels)


@footprint(group_norm)
def _(x: Pointer, affine: PerChannel, f: Elementwise | None, y: Pointer, pieces: Pieces) -> Accesses:
    yield reads(x, *pieces.of_images())
    yield from map(pieces.reading, affine)
    yield writes(y, *pieces.of_images())


@kernel
def piece_gradient_sums(delta: Pointer, x: Pointer, centre: Pointer, sums: Pointer, pieces: Pieces) -> None:
    """sums[piece] = (Σ δ of each channel, Σ δ·(x − centre) of each)"""
    first, count, per_sample, pixels, channels = pieces
    for piece in range(first, first + count):
        start, own_centre = piece * pixels * channels, centre + piece // per_sample * channels
        gradient_sums(delta + start, x + start, own_centre, sums + piece * (2 * channels + 1), pixels, channels, 0)


@footprint(piece_gradient_sums)
def _(delta: Pointer, x: Pointer, centre: Pointer, sums: Pointer, pieces: Pieces) -> Accesses:
    yield from (reads(each, *pieces.of_images()) for each in (delta, x))
    yield pieces.reading(centre)
    yield writes(sums, *pieces.of_sums(2 * pieces.channels))


class Settled(NamedTuple):
    """Of (samples, channels): each sample's share of ∂γ and ∂β, and what `group_norm_backward` takes."""

    gamma: Pointer
    beta: Pointer
    scale: Pointer
    pull_scale: Pointer
    pull_shift: Pointer


@kernel
def settle_group_gradients(sums: Pointer, groups: Groups, rescale: Pointer, out: Settled) -> None:
    """∂γ = Σ δ·x̂, ∂β = Σ δ, and pull = (mean(γδ) + x̂·mean(γδ·x̂))·rescale, with means over a group."""
    _, pieces, pixels, channels, size, gamma = groups
    stride, per_term = 2 * channels + 1, 1 / (pieces * pixels * size)
    for n in range(groups.samples):
        for first in range(0, channels, size):
            inverse = rescale[n * channels + first]
            all_plain = all_weighted = 0.0
            for c in range(first, first + size):
                plain = weighted = 0.0
                for piece in range(n * pieces, (n + 1) * pieces):
                    plain += sums[piece * stride + c]
                    weighted += sums[piece * stride + channels + c] * inverse
                out.gamma[n * channels + c], out.beta[n * channels + c] = weighted, plain
                all_plain += gamma[c] * plain
                all_weighted += gamma[c] * weighted
            for c in range(first, first + size):
                out.scale[n * channels + c] = gamma[c] * inverse
                out.pull_scale[n * channels + c] = all_weighted * inverse * inverse * per_term
                out.pull_shift[n * channels + c] = all_plain * inverse * per_term


@footprint(settle_group_gradients)
def _(sums: Pointer, groups: Groups, rescale: Pointer, out: Settled) -> Accesses:
    yield groups.reading(sums)
    yield reads(groups.gamma, groups.channels)
    yield reads(rescale, groups.samples * groups.channels)
    yield from (writes(each, groups.samples * groups.channels) for each in out)


@kernel
def group_norm_backward(
    delta: Pointer, x: Pointer, scale: Pointer, pull: PerChannel, out: Pointer, pieces: Pieces
) -> None:
    """∂x = δ·scale − pull(x), with those of each sample."""
    first, count, per_sample, pixels, channels = pieces
    for piece in range(first, first + count):
        centre, slope, shift = for_piece(pull, pieces, piece)
        own_scale = scale + piece // per_sample * channels
        for i in range(piece * pixels, (piece + 1) * pixels):
            for c in range(0, channels, lanes(x)):
                at, n = i * channels + c, channels - c
                pulled = (load(x + at, n) - load(centre + c, n)) * load(slope + c, n) + load(shift + c, n)
                store(out + at, load(delta + at, n) * load(own_scale + c, n) - pulled, n)


@footprint(group_norm_backward)
def _(delta: Pointer, x: Pointer, scale: Pointer, pull: PerChannel, out: Pointer, pieces: Pieces) -> Accesses:
    yield from (reads(each, *pieces.of_images()) for each in (delta, x))
    yield from map(pieces.reading, (scale, *pull))
    yield writes(out, *pieces.of_images())
