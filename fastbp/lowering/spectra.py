"""Room for Winograd's spectra, and the calls that fill them from images and filters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastbp.kernels import winograd
from fastbp.kernels.images import Image
from fastbp.kernels.matmul import Right
from fastbp.kernels.winograd import Spectrum
from fastbp.lowering import thresholds
from fastbp.lowering.operands import Weights, steps
from fastbp.lowering.shares import odd_lines, padded
from fastbp.lowering.thresholds import LINE
from fastbp.lowering.tiling import Tiling
from fastbp.runtime.plan import SPAN, Block, Plan
from fastbp.runtime.symbols import Reference
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU

SPARE_ROWS = max(rows for rows, _ in CPU.tiles) - 1  # after each plane, for the micro-kernel's last tile


def plane_size(rows: int, stride: int) -> int:
    return odd_lines((rows + SPARE_ROWS) * stride)


def from_row(spectrum: Spectrum, first: Index) -> Spectrum:
    return spectrum._replace(data=spectrum.data + first * spectrum.stride)


@dataclass(frozen=True)
class Spectra:
    """Those of one tiled convolution."""

    plan: Plan
    tiling: Tiling

    def planes(self, allocate: Callable[[int], Reference], rows: int, stride: int) -> Spectrum:
        plane = plane_size(rows, stride)
        return Spectrum(allocate(self.tiling.frequencies * plane), plane, stride)

    def room(self, allocate: Callable[[int], Reference], tiles: int, channels: int) -> Spectrum:
        stride = padded(channels, CPU.lanes(self.plan.dtype))
        stride += LINE if stride % thresholds.CROWDED_STRIDE == 0 else 0
        return self.planes(allocate, tiles, stride)

    def transform(self, block: Block, name: str, image: Image, out: Spectrum, first: Index, count: Index) -> None:
        """By the tiling's matrices of this name, for `count` tiles from tile `first` on."""
        y, x = self.tiling.transforms(name, transposed=name == "result")
        padding = np.zeros(1 if name == "filter" else image.x.size * image.stride, self.plan.dtype)
        block.call(winograd.to_spectrum, y, x, image, padding, out, first, count)

    def of_batch(self, name: str, image: Image) -> Spectrum:
        tiles = self.plan.batch * self.tiling.count
        spectrum = self.room(self.plan.buffer, self.plan.most(tiles), image.channels)
        block = self.plan.split(tiles)
        self.transform(block, name, image, from_row(spectrum, block.first), block.first, block.count)
        return spectrum

    def own_filters(self, block: Block, weights: Weights, width: int) -> Right:
        """F̂ for the block's columns, in panels of this width."""
        plane, taps = odd_lines(block.capacity * weights.depth), len(weights.taps)
        panels = self.plan.scratch(taps * plane)
        out = self.plan.scratch(self.tiling.frequencies * plane)
        weights.pack(block, panels, width, steps(taps, plane), weights.depth)
        filters = self.tiling.filters(panels, plane, SPAN * weights.depth)
        self.transform(block, "filter", filters, Spectrum(out, plane, 0), 0, 1)
        return Right(out, width, weights.depth, plane)

    def shared_filters(self, weights: Weights, width: int) -> Right:
        """All of F̂, for every part to read. The parts share out its rows, for it may have just one panel."""
        plan, depth, taps = self.plan, weights.depth, len(weights.taps)
        columns = padded(weights.columns, width)
        plane = odd_lines(columns * depth)
        out = plan.buffer(self.tiling.frequencies * plane)
        grain = LINE if depth >= LINE * plan.parts else thresholds.FEW_TERMS
        rows = plan.split(depth, grain, thresholds.CHANNEL_BLOCK)
        tap_size = odd_lines(columns * rows.capacity)
        panels = plan.scratch(taps * tap_size)
        all_columns = Block(plan, rows.loop, 0, weights.columns, weights.columns)
        weights.rows(rows).pack(all_columns, panels, width, steps(taps, tap_size), rows.capacity)
        panels_as_tiles = self.tiling.filters(panels, tap_size, rows.count * width, step=rows.capacity * width)
        own = Spectrum(out + rows.first * width, plane, depth * width)
        self.transform(rows, "filter", panels_as_tiles, own, 0, columns // width)
        return Right(out, width, depth, plane)
