"""Cuts a convolution into regions, in each of which all positions take the same taps.

That is how the gradient of a strided convolution is found without scattering. It also leaves out the padding: an edge
or a corner takes only those taps that reach the image, so nothing is copied, and no zeros are multiplied.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastbp.kernels.im2row import Axis
from fastbp.lowering import thresholds
from fastbp.lowering.operands import steps
from fastbp.runtime.plan import Plan
from fastbp.simd.cpu import CPU
from fastbp.simd.values import TileShape


class Strip(NamedTuple):
    """Along one axis: under tap `taps[t]`, the result at `positions[p]` reads `sources[p] + shifts[t]`."""

    positions: np.ndarray
    sources: np.ndarray
    taps: np.ndarray
    shifts: np.ndarray

    def moved(self, padding: int) -> Strip:
        """For a copy of the source that has so much padding before it."""
        return self._replace(shifts=self.shifts + padding)

    def clipped(self, size: int) -> list[Strip]:
        """The same, without the taps that read outside a source of this size."""
        bounds = np.searchsorted(np.sort(self.shifts), [-self.sources, size - self.sources])
        cuts = np.flatnonzero(np.diff(bounds).any(axis=0)) + 1
        strips = []
        for positions, sources in zip(np.split(self.positions, cuts), np.split(self.sources, cuts), strict=True):
            is_inside = (sources[0] + self.shifts >= 0) & (sources[0] + self.shifts < size)
            strips.append(Strip(positions, sources, self.taps[is_inside], self.shifts[is_inside]))
        return strips


def forward_strips(axis: Axis) -> list[Strip]:
    sources = steps(axis.out, axis.stride) - axis.before
    return [Strip(steps(axis.out), sources, steps(axis.kernel), steps(axis.kernel, axis.dilation))]


def backward_strips(axis: Axis) -> list[Strip]:
    """From the outputs to the inputs: one for each remainder of an input's position by the stride."""
    strips = []
    for first in range(min(axis.stride, axis.size)):
        outputs, remainders = np.divmod(first + axis.before - steps(axis.kernel, axis.dilation), axis.stride)
        inputs, taps = np.arange(first, axis.size, axis.stride), np.flatnonzero(remainders == 0)
        strips.append(Strip(inputs, steps(len(inputs)), taps, outputs[taps]))
    return strips


def cover(strips: Sequence[Strip], size: int) -> Axis:
    """The padded axis that holds a source of this size, and all that the strips read."""
    reading = [strip for strip in strips if len(strip.taps)]
    low = min([0, *(int(strip.sources[0] + strip.shifts.min()) for strip in reading)])
    high = max([size, *(int(strip.sources[-1] + strip.shifts.max()) + 1 for strip in reading)])
    return Axis(size, high - low, before=-low)


class Regions(NamedTuple):
    """Each pair of strips is one. A call should get this many samples, so that small regions fill their tiles."""

    y: list[Strip]
    x: list[Strip]
    samples: int = 1

    def pairs(self) -> list[tuple[Strip, Strip]]:
        """Those with the most taps come first."""
        return sorted(itertools.product(self.y, self.x), key=lambda pair: -len(pair[0].taps) * len(pair[1].taps))

    def cost(self, tile: TileShape, depth: int, vectors: int) -> float:
        """Of one sample, in multiply-adds of vectors, where a tap has this depth and a result so many vectors."""
        total = 0.0
        for y, x in self.pairs():
            rows = math.ceil(len(y.positions) * len(x.positions) * self.samples / tile.rows) * tile.rows
            total += rows * vectors * (len(y.taps) * len(x.taps) * depth + thresholds.TILE_COST) + thresholds.CALL_COST
        return total / self.samples


def without_padding(
    plan: Plan, whole: Regions, source: tuple[int, ...], tile: TileShape, depth: int, columns: int
) -> Regions | None:
    """Regions that read only the source, of (height, width, channels), if that beats a padded copy of it.

    A tap has this depth, and all groups together have so many columns.
    """
    height, width, channels = source
    padded_pixels = cover(whole.y, height).out * cover(whole.x, width).out
    taps = max(len(y.taps) * len(x.taps) for y, x in whole.pairs())
    is_summed_in_blocks = taps * depth > thresholds.DEPTH_BLOCK  # which would end elsewhere in each region
    if padded_pixels == height * width or taps > thresholds.MOST_CLIPPED_TAPS:
        return None
    if not plan.sizing.by_samples or (plan.precision == "exact" and is_summed_in_blocks):
        return None
    y = [piece for strip in whole.y for piece in strip.clipped(height)]
    x = [piece for strip in whole.x for piece in strip.clipped(width)]
    if len(y) * len(x) > thresholds.MOST_REGIONS:
        return None
    vectors = math.ceil(columns / tile.lanes)
    sample_bytes = height * width * channels * plan.dtype.itemsize
    most_samples = max(1, min(math.ceil(plan.capacity / plan.parts), 2 * CPU.block_bytes // sample_bytes))
    options = [Regions(y, x, samples) for samples in {min(most_samples, n) for n in (1, 2, 3, tile.rows)}]
    # More samples must gain a little, for they take room in the cache.
    best = min(options, key=lambda option: option.cost(tile, depth, vectors) * (1 + option.samples / 100))
    copying = thresholds.COPY_COST * padded_pixels * math.ceil(channels / tile.lanes)
    with_copy = whole._replace(samples=most_samples).cost(tile, depth, vectors) + copying
    return best if best.cost(tile, depth, vectors) < thresholds.WORTH_CLIPPING * with_copy else None
