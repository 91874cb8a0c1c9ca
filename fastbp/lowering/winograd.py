"""Winograd convolution, in all three passes, for stride 1: 36 products give a 4×4 tile of a 3×3 convolution.

Forward, with ˆ for the transforms, ŷ = x̂·F̂ at each frequency. The input's gradient is the same computation on δ
with transposed filters, and the filters' gradient is x̂ᵀ·δ̂, which reuses δ̂. `tiling.py` has the transforms.

With small filters, a part takes a few tiles through all the steps. With large ones, the whole batch is transformed
first, and a part takes a few channels through the rest, so that F̂ is never stored whole.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastbp.kernels import sums, winograd
from fastbp.kernels.im2row import Window
from fastbp.kernels.images import Image
from fastbp.kernels.matmul import Extents, Finish, Left, Result, Right
from fastbp.kernels.mending import mend_gradient
from fastbp.kernels.winograd import Audit, Spectrum
from fastbp.lowering import mixing, thresholds
from fastbp.lowering.cook_toom import Matrices
from fastbp.lowering.epilogues import Epilogue
from fastbp.lowering.mending import doubt_list, image_of, mend_pixels, windows_of
from fastbp.lowering.operands import Weights, add_product, blocked, choose_tile, row_stride, steps
from fastbp.lowering.shares import Shares, odd_lines, padded
from fastbp.lowering.thresholds import LINE
from fastbp.lowering.tiling import Tiling
from fastbp.runtime.plan import SPAN, Block, Plan
from fastbp.runtime.sizing import shares_evenly
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU

SPARE_ROWS = max(rows for rows, _ in CPU.tiles) - 1  # after each plane, for the micro-kernel's last tile


class Tiles(NamedTuple):
    first: Index
    count: Index
    capacity: int


class Convolve(NamedTuple):
    """y = epilogue(the input convolved with the weights)"""

    weights: Weights
    y: Tensor
    epilogue: Epilogue
    is_gradient: bool  # then what cannot be told from zero becomes zero, for an optimizer such as Adam would amplify it


class Correlate(NamedTuple):
    """out = the filters' gradient, if the input is δ and y is the convolution's own input."""

    y: Tensor
    out: Reference


class Passes:
    """The passes of one tiled convolution, from the input x to `outputs` channels."""

    def __init__(self, plan: Plan, tiling: Tiling, x: Tensor, outputs: int) -> None:
        inputs = x.channels
        self.plan, self.tiling, self.x = plan, tiling, x
        self.inputs, self.outputs = inputs, outputs
        self.batch_tiles = plan.batch * tiling.count
        self.tiles = plan.most(self.batch_tiles)
        self.gradient_tile = choose_tile(plan.dtype, outputs, inputs)
        self.flops = 2 * tiling.frequencies * self.tiles * inputs * outputs
        filter_bytes = tiling.frequencies * inputs * outputs * plan.dtype.itemsize
        has_own_copy = filter_bytes <= self._own_spectrum_blocks() * CPU.block_bytes
        self.is_large = not (has_own_copy and self.tiles >= thresholds.LEAST_PART_TILES * plan.parts)
        # Parts that share a block of columns each transform its filters, so with many parts the blocks are narrow.
        own_columns = max(outputs // plan.parts, 2 * CPU.lanes(plan.dtype)) if self.is_large else outputs
        self.tile = choose_tile(plan.dtype, self.tiles, min(outputs, own_columns))
        tile_bytes = tiling.frequencies * (inputs + outputs) * plan.dtype.itemsize
        self.mixes = mixing.pays(plan, self.tile, mixing.Call(self.tiles, outputs, inputs))
        growth = thresholds.MIXED_TILE_GROWTH if self.mixes else 1
        self.block_tiles = max(growth * thresholds.LEAST_BLOCK_TILES, CPU.block_bytes // tile_bytes)
        self.block_channels = growth * thresholds.CHANNEL_BLOCK

    def _own_spectrum_blocks(self) -> int:
        """Each part sums its own gradient spectrum only if that is small, or there are few parts."""
        parts = self.plan.parts
        if parts <= thresholds.FEW_PARTS and self.tiles >= thresholds.MANY_PART_TILES * parts:
            return thresholds.OWN_SPECTRUM_OF_FEW
        return thresholds.OWN_SPECTRUM if parts <= thresholds.MANY_PARTS else thresholds.OWN_SPECTRUM_OF_MANY

    def _spectrum(self, allocate: Callable[[int], Reference], tiles: int, channels: int) -> Spectrum:
        stride = padded(channels, CPU.lanes(self.plan.dtype))
        stride += LINE if stride % thresholds.CROWDED_STRIDE == 0 else 0
        return self._planes(allocate, tiles, stride)

    def _planes(self, allocate: Callable[[int], Reference], rows: int, stride: int) -> Spectrum:
        plane = odd_lines((rows + SPARE_ROWS) * stride)
        return Spectrum(allocate(self.tiling.frequencies * plane), plane, stride)

    def _transform(self, block: Block, name: str, image: Image, out: Spectrum, first: Index, count: Index) -> None:
        y, x = self.tiling.transforms(name, transposed=name == "result")
        padding = np.zeros(1 if name == "filter" else image.x.size * image.stride, self.plan.dtype)
        block.call(winograd.to_spectrum, y, x, image, padding, out, first, count)

    def _whole_spectrum(self, name: str, image: Image) -> Spectrum:
        spectrum = self._spectrum(self.plan.buffer, self.tiles, image.channels)
        block = self.plan.split(self.batch_tiles)
        own = spectrum._replace(data=spectrum.data + block.first * spectrum.stride)
        self._transform(block, name, image, own, block.first, block.count)
        return spectrum

    def _filter_spectrum(self, block: Block, weights: Weights, out: Reference, plane: int) -> None:
        """F̂ for the block's columns, in panels."""
        size = odd_lines(block.capacity * self.inputs)
        panels = self.plan.scratch(len(weights.taps) * size)
        weights.pack(block, panels, self.tile.width, steps(len(weights.taps), size), self.inputs)
        filters = self.tiling.filters(panels, size, SPAN * self.inputs)
        self._transform(block, "filter", filters, Spectrum(out, plane, 0), 0, 1)

    def _fetching(self, size: Extents, a_count: int, b_count: int, c_count: int) -> Extents:
        """Spectra that exceed the core's cache are fetched one frequency ahead. The counts are of one frequency."""
        counts = a_count, b_count, c_count
        all_bytes = self.tiling.frequencies * sum(counts) * self.plan.dtype.itemsize
        is_far = all_bytes > thresholds.FAR_SPECTRA * CPU.block_bytes
        return size._replace(next_group=counts) if is_far else size

    def _mixing(self, rows: int, columns: int, depth: int, is_along: bool) -> mixing.Call | None:
        return mixing.Call(rows, columns, depth, is_along) if self.mixes else None

    def _audit(self, along: Sequence[Matrices], tiles: int, faint: float, is_gradient: bool) -> Audit:
        bulk = math.prod(matrices.bulk() for matrices in along)
        pixels = math.prod(matrices.result.outputs for matrices in along)
        noise = thresholds.NOISE["mixed" if self.mixes else self.plan.dtype.name] if is_gradient else None
        return Audit(doubt_list(self.plan, tiles * pixels), faint / bulk, noise)

    def _convolve(self, block: Block, x: Spectrum, filters: Right, job: Convolve, tiles: Tiles) -> None:
        """y = epilogue(the inverse transform of x̂·F̂), for the block's tiles or, with large filters, its channels."""
        plan, tiling = self.plan, self.tiling
        column, columns = (block.first, block.count) if self.is_large else (0, self.outputs)
        y = image_of(job.y, tiling.target, block.sample, column, columns)
        products = self._spectrum(plan.scratch, tiles.capacity, block.capacity if self.is_large else self.outputs)
        left = Left(x.data, row_stride(self.tile, x.stride), 1, x.plane, fetches=1)
        result = Result(products.data, products.stride, products.plane)
        size = blocked(plan, self.tile, tiling.frequencies, tiles.count, y.channels, self.inputs, self.inputs)
        size = self._fetching(size, tiles.capacity * x.stride, filters.step, tiles.capacity * products.stride)
        flops = self.flops * (tiles.capacity / self.tiles if self.is_large else 1)
        mixes = self._mixing(tiles.capacity, block.capacity if self.is_large else self.outputs, self.inputs, True)
        add_product(block, self.tile, left, filters, result, size, Finish(), flops=flops, mixes=mixes)
        finish = job.epilogue.finish(plan.dtype, block.sample, column)
        faint = thresholds.FAINT_GRADIENT if job.is_gradient else thresholds.FAINT_OUTPUT
        audit = self._audit(tiling.along, tiles.capacity, faint, job.is_gradient)
        arguments = *tiling.transforms("result"), products, y, finish, audit, tiles.first, tiles.count
        block.call(winograd.from_spectrum, *arguments, fused=job.epilogue.bodies)
        weights = replace(job.weights, taps=job.weights.taps[::-1].copy()) if tiling.scatters else job.weights
        windows = windows_of(self.x, block.sample, tiling.reaches())
        mend_pixels(block, audit.doubts, windows, weights, column, y, finish, tiles.first, tiles.count)

    def _correlate(self, block: Block, x: Spectrum, y: Image, tiles: Tiles, out: Spectrum, accumulate: Index) -> None:
        """out[frequency] = ŷᵀ·x̂, of (y's channels, inputs)"""
        channels = block.capacity if self.is_large else self.outputs
        spectrum, tile = self._spectrum(self.plan.scratch, tiles.capacity, channels), self.gradient_tile
        self._transform(block, "result", y, spectrum, tiles.first, tiles.count)
        left = Left(spectrum.data, row_stride(tile, 1), spectrum.stride, spectrum.plane, fetches=1)
        result = Result(out.data, self.inputs, out.plane, accumulate)
        size = blocked(self.plan, tile, self.tiling.frequencies, y.channels, self.inputs, tiles.count, tiles.capacity)
        size = self._fetching(size, tiles.capacity * spectrum.stride, tiles.capacity * x.stride, channels * self.inputs)
        right = Right(x.data, x.stride, 1, x.plane)
        mixes = self._mixing(channels, self.inputs, tiles.capacity, is_along=False)
        add_product(block, tile, left, right, result, size, Finish(), flops=self.flops, mixes=mixes)

    def _filter_gradient(self, block: Block, spectrum: Spectrum, job: Correlate) -> None:
        """The inverse transform, for the block's channels of y."""
        tiling, row = self.tiling, self.inputs
        out = tiling.filters(job.out + block.first * row, self.outputs * row, row, step=row)
        along = [matrices.for_gradient() for matrices in tiling.along]
        faint = thresholds.FAINT_LONG_ROW if row >= thresholds.LONG_ROW else thresholds.FAINT_ROW
        audit = self._audit(along, block.capacity, faint, is_gradient=True)
        block.call(
            winograd.from_spectrum, *tiling.gradient_transforms(), spectrum, out, Finish(), audit, 0, block.count
        )
        images, window = job.y.data + block.first, Window(tiling.axes[0], tiling.axes[1], self.outputs)
        arguments = audit.doubts, images, window, self.x.data, self.plan.batch, out
        block.call(mend_gradient, *arguments, moved=1, count=block.count)

    def run(self, convolution: Convolve | None, correlation: Correlate | None) -> None:
        (self._by_channels if self.is_large else self._by_tiles)(convolution, correlation)

    def _by_tiles(self, convolution: Convolve | None, correlation: Correlate | None) -> None:
        plan, tiling, width = self.plan, self.tiling, self.tile.width
        plane = odd_lines(padded(self.outputs, width) * self.inputs)
        if convolution:
            filters = Right(plan.buffer(tiling.frequencies * plane), width, self.inputs, plane)
            block = plan.split(self.outputs, width, thresholds.CHANNEL_BLOCK)
            self._filter_spectrum(block, convolution.weights, filters.data + block.first * self.inputs, plane)
        share_plane = odd_lines((self.outputs + SPARE_ROWS) * self.inputs)
        shares = Shares(plan, tiling.frequencies * share_plane)
        for block in plan.blocks(tiling.count, self.block_tiles):
            tiles = Tiles(block.first, block.count, block.capacity)
            spectrum = self._spectrum(plan.scratch, block.capacity, self.inputs)
            source = image_of(self.x, tiling.source, block.sample)
            self._transform(block, "source", source, spectrum, block.first, block.count)
            if correlation:
                image = image_of(correlation.y, tiling.partner, block.sample)
                self._correlate(block, spectrum, image, tiles, Spectrum(shares.own, share_plane, 0), block.resumed)
            if convolution:
                self._convolve(block, spectrum, filters, convolution, tiles)
        if correlation:
            parts = block.parts
            block = plan.split(self.outputs, chunk=math.ceil(thresholds.SUMMED_AT_ONCE / self.inputs))
            total = self._planes(plan.scratch, block.capacity, self.inputs)
            for frequency in range(tiling.frequencies):
                first_share = shares.data + frequency * share_plane + block.first * self.inputs
                out = total.data + frequency * total.plane
                block.call(sums.sum_parts, first_share, shares.stride, parts, out, block.count * self.inputs)
            self._filter_gradient(block, total, correlation)

    def _correlate_by_channels(self, spectrum: Spectrum, job: Correlate) -> None:
        block = self.plan.split(self.outputs, LINE, self.block_channels)
        image = image_of(job.y, self.tiling.partner, 0, block.first, block.count)
        total = self._planes(self.plan.scratch, block.capacity, self.inputs)
        self._correlate(block, spectrum, image, Tiles(0, self.batch_tiles, self.tiles), total, 0)
        self._filter_gradient(block, total, job)

    def _correlate_by_frequencies(self, x: Spectrum, job: Correlate) -> None:
        """With too few channels to go round, the parts share out the frequencies too, and so store the result."""
        plan, tile, row, frequencies = self.plan, self.gradient_tile, self.inputs, self.tiling.frequencies
        y = self._whole_spectrum("result", image_of(job.y, self.tiling.partner, 0))
        total = self._planes(plan.buffer, self.outputs, row)
        for block, own in plan.split_both(self.outputs, LINE, None, frequencies):
            left = Left(y.data + (own.first * y.plane + block.first), 1, y.stride, y.plane, fetches=1)
            right = Right(x.data + own.first * x.plane, x.stride, 1, x.plane)
            out = total.data + (own.first * total.plane + block.first * row)
            result = Result(out, steps(block.capacity, row), total.plane)
            size = blocked(plan, tile, own.count, block.count, row, self.batch_tiles, self.tiles)
            mixes = self._mixing(block.capacity, row, self.tiles, is_along=False)
            add_product(block, tile, left, right, result, size, Finish(), flops=self.flops * own.portion, mixes=mixes)
        block = plan.split(self.outputs)
        self._filter_gradient(block, total._replace(data=total.data + block.first * row), job)

    def _by_channels(self, convolution: Convolve | None, correlation: Correlate | None) -> None:
        plan, tiling = self.plan, self.tiling
        spectrum = self._whole_spectrum("source", image_of(self.x, tiling.source, 0))
        if correlation and shares_evenly(math.ceil(self.outputs / LINE), plan.parts):
            self._correlate_by_channels(spectrum, correlation)
        elif correlation:
            self._correlate_by_frequencies(spectrum, correlation)
        if convolution:
            for block, own in plan.split_both(self.outputs, self.tile.width, self.block_channels, self.batch_tiles):
                plane = odd_lines(block.capacity * self.inputs)
                filters = Right(plan.scratch(tiling.frequencies * plane), self.tile.width, self.inputs, plane)
                self._filter_spectrum(block, convolution.weights, filters.data, plane)
                rows = spectrum._replace(data=spectrum.data + own.first * spectrum.stride)
                self._convolve(block, rows, filters, convolution, Tiles(own.first, own.count, own.capacity))
