"""Winograd convolution, in all three passes, for stride 1: 36 products give a 4×4 tile of a 3×3 convolution.

Forward, with ˆ for the transforms, ŷ = x̂·F̂ at each frequency. The input's gradient is the same computation on δ
with transposed filters, and the filters' gradient is x̂ᵀ·δ̂, which reuses δ̂. `tiling.py` has the transforms.

With small filters, a part takes a few tiles through all the steps. With large ones, the whole batch is transformed
first, and a part takes a few channels through the rest, so that F̂ is never stored whole. Where many parts would each
get few tiles or channels, they share out the filters' gradient by frequencies instead.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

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
from fastbp.lowering.operands import Weights, add_product, blocked, choose_tile, row_stride
from fastbp.lowering.shares import Shares, padded, share_of_planes
from fastbp.lowering.spectra import Spectra, from_row, plane_size
from fastbp.lowering.thresholds import LINE
from fastbp.lowering.tiling import Tiling
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.sizing import shares_evenly
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU


class Tiles(NamedTuple):
    first: Index
    count: Index
    capacity: int

    @staticmethod
    def of(block: Block) -> Tiles:
        return Tiles(block.first, block.count, block.capacity)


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
        self.spectra = Spectra(plan, tiling)
        self.batch_tiles = plan.batch * tiling.count
        self.tiles = plan.most(self.batch_tiles)
        self.gradient_tile = choose_tile(plan.dtype, outputs, inputs)
        self.flops = 2 * tiling.frequencies * self.tiles * inputs * outputs
        filter_bytes = tiling.frequencies * inputs * outputs * plan.dtype.itemsize
        self.has_small_filters = filter_bytes <= self._whole_spectrum_blocks() * CPU.block_bytes
        self.goes_by_channels = not self.has_small_filters or self.tiles < thresholds.LEAST_PART_TILES * plan.parts
        # Parts that share a block of columns each transform its filters, so with many parts the blocks are narrow.
        own_columns = max(outputs // plan.parts, 2 * CPU.lanes(plan.dtype)) if self.goes_by_channels else outputs
        self.tile = choose_tile(plan.dtype, self.tiles, min(outputs, own_columns))
        tile_bytes = tiling.frequencies * (inputs + outputs) * plan.dtype.itemsize
        self.mixes = mixing.pays(plan, self.tile, self._mixed_call())
        growth = thresholds.MIXED_TILE_GROWTH if self.mixes else 1
        self.block_tiles = max(growth * thresholds.LEAST_BLOCK_TILES, CPU.block_bytes // tile_bytes)
        self.block_channels = growth * thresholds.CHANNEL_BLOCK

    def _mixed_call(self) -> mixing.Call:
        """The sizes that one call would get, over which its rounding is spread."""
        growth = thresholds.MIXED_TILE_GROWTH
        if self.goes_by_channels:
            return mixing.Call(self.tiles, min(self.outputs, growth * thresholds.CHANNEL_BLOCK), self.inputs)
        return mixing.Call(min(self.tiles, growth * thresholds.LEAST_BLOCK_TILES), self.outputs, self.inputs)

    def _whole_spectrum_blocks(self) -> int:
        parts = self.plan.parts
        if parts <= thresholds.FEW_PARTS and self.tiles >= thresholds.MANY_PART_TILES * parts:
            return thresholds.WHOLE_SPECTRUM_OF_FEW
        return thresholds.WHOLE_SPECTRUM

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
        """y = epilogue(the inverse transform of x̂·F̂), for the block's tiles or its channels."""
        plan, tiling = self.plan, self.tiling
        column, columns = (block.first, block.count) if self.goes_by_channels else (0, self.outputs)
        y = image_of(job.y, tiling.target, block.sample, column, columns)
        most_columns = block.capacity if self.goes_by_channels else self.outputs
        products = self.spectra.room(plan.scratch, tiles.capacity, most_columns)
        left = Left(x.data, row_stride(self.tile, x.stride), 1, x.plane, fetches=1)
        result = Result(products.data, products.stride, products.plane)
        size = blocked(plan, self.tile, tiling.frequencies, tiles.count, y.channels, self.inputs, self.inputs)
        filter_count = padded(most_columns, self.tile.width) * self.inputs
        size = self._fetching(size, tiles.capacity * x.stride, filter_count, tiles.capacity * products.stride)
        flops = self.flops * (tiles.capacity / self.tiles if self.goes_by_channels else 1)
        mixes = self._mixing(tiles.capacity, most_columns, self.inputs, is_along=True)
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
        channels = block.capacity if self.goes_by_channels else self.outputs
        spectrum, tile = self.spectra.room(self.plan.scratch, tiles.capacity, channels), self.gradient_tile
        self.spectra.transform(block, "result", y, spectrum, tiles.first, tiles.count)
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
        if self.goes_by_channels:
            self._by_channels(convolution, correlation)
        elif correlation and self._has_few_tiles_for_own_sums():
            self._by_tiles_and_frequencies(convolution, correlation)
        else:
            self._by_tiles(convolution, correlation)

    def _has_few_tiles_for_own_sums(self) -> bool:
        """Whether a part's own spectrum of the filters' gradient would be larger than those of its tiles."""
        parts, inputs, outputs = self.plan.parts, self.inputs, self.outputs
        return parts > thresholds.FEW_PARTS and inputs * outputs * parts > self.tiles * (inputs + outputs)

    def _by_tiles(self, convolution: Convolve | None, correlation: Correlate | None) -> None:
        plan, tiling, spectra = self.plan, self.tiling, self.spectra
        filters = spectra.shared_filters(convolution.weights, self.tile.width) if convolution else None
        share_plane = plane_size(self.outputs, self.inputs)
        shares = Shares(plan, tiling.frequencies * share_plane)
        for block in plan.blocks(tiling.count, self.block_tiles):
            tiles, x = Tiles.of(block), spectra.room(plan.scratch, block.capacity, self.inputs)
            spectra.transform(block, "source", image_of(self.x, tiling.source, block.sample), x, *tiles[:2])
            if correlation:
                image = image_of(correlation.y, tiling.partner, block.sample)
                self._correlate(block, x, image, tiles, Spectrum(shares.own, share_plane, 0), block.resumed)
            if convolution and filters:
                self._convolve(block, x, filters, convolution, tiles)
        if correlation:
            self._add_up(Spectrum(shares.data, share_plane, self.inputs), shares.stride, block.parts, correlation)

    def _by_tiles_and_frequencies(self, convolution: Convolve | None, correlation: Correlate) -> None:
        """Each part leaves its tiles' spectra for the filters' gradient."""
        plan, tiling, spectra = self.plan, self.tiling, self.spectra
        filters = spectra.shared_filters(convolution.weights, self.tile.width) if convolution else None
        all_x, all_y = (spectra.room(plan.buffer, self.tiles, size) for size in (self.inputs, self.outputs))
        for block in plan.blocks(tiling.count, self.block_tiles):
            tiles, first = Tiles.of(block), block.sample * tiling.count + block.first
            x, y = from_row(all_x, first), from_row(all_y, first)
            spectra.transform(block, "source", image_of(self.x, tiling.source, block.sample), x, *tiles[:2])
            spectra.transform(block, "result", image_of(correlation.y, tiling.partner, block.sample), y, *tiles[:2])
            if convolution and filters:
                self._convolve(block, x, filters, convolution, tiles)
        self._correlate_by_frequencies(all_x, all_y, correlation)

    def _add_up(self, first_share: Spectrum, stride: int, parts: Index, job: Correlate) -> None:
        """The parts' spectra of the filters' gradient, which lie `stride` apart."""
        block = self.plan.split(self.outputs, chunk=math.ceil(thresholds.SUMMED_AT_ONCE / self.inputs))
        total = self.spectra.planes(self.plan.scratch, block.capacity, self.inputs)
        for frequency in range(self.tiling.frequencies):
            terms = from_row(first_share, block.first).data + frequency * first_share.plane
            out = total.data + frequency * total.plane
            block.call(sums.sum_parts, terms, stride, parts, out, block.count * self.inputs)
        self._filter_gradient(block, total, job)

    def _correlate_by_channels(self, spectrum: Spectrum, job: Correlate) -> None:
        block = self.plan.split(self.outputs, LINE, self.block_channels)
        image = image_of(job.y, self.tiling.partner, 0, block.first, block.count)
        total = self.spectra.planes(self.plan.scratch, block.capacity, self.inputs)
        self._correlate(block, spectrum, image, Tiles(0, self.batch_tiles, self.tiles), total, 0)
        self._filter_gradient(block, total, job)

    def _correlate_by_frequencies(self, x: Spectrum, y: Spectrum, job: Correlate) -> None:
        """The parts share out the rows of all frequencies, so that each reads little. They must store the result."""
        plan, tile, frequencies = self.plan, self.gradient_tile, self.tiling.frequencies
        total = self.spectra.planes(plan.buffer, self.outputs, self.inputs)
        for part, block in enumerate(plan.part_by_part()):
            for planes, rows in share_of_planes(frequencies, self.outputs, tile.rows, part, plan.parts):
                left = Left(y.data + (planes.start * y.plane + rows.start), row_stride(tile, 1), y.stride, y.plane, 1)
                right = Right(x.data + planes.start * x.plane, x.stride, 1, x.plane)
                out = from_row(total, rows.start).data + planes.start * total.plane
                result = Result(out, total.stride, total.plane)
                size = blocked(plan, tile, len(planes), len(rows), self.inputs, self.batch_tiles, self.tiles)
                mixes = self._mixing(len(rows), self.inputs, self.tiles, is_along=False)
                flops = 2 * len(planes) * len(rows) * self.inputs * self.tiles
                add_product(block, tile, left, right, result, size, Finish(), flops=flops, mixes=mixes)
        block = plan.split(self.outputs)
        self._filter_gradient(block, from_row(total, block.first), job)

    def _has_channels_for_all(self) -> bool:
        """With few channels each, parts would wait for the batch's spectrum, unless the result is larger still."""
        parts = self.plan.parts
        has_enough = self.outputs >= thresholds.LEAST_GRADIENT_ROWS * parts or parts <= thresholds.FEW_PARTS
        is_result_larger = 4 * self.outputs / parts > self.tiles  # it would be written and read, and neither is shared
        return shares_evenly(math.ceil(self.outputs / LINE), parts) and (has_enough or is_result_larger)

    def _by_channels(self, convolution: Convolve | None, correlation: Correlate | None) -> None:
        tiling = self.tiling
        spectrum = self.spectra.of_batch("source", image_of(self.x, tiling.source, 0))
        if correlation and self._has_channels_for_all():
            self._correlate_by_channels(spectrum, correlation)
        elif correlation:
            partner = self.spectra.of_batch("result", image_of(correlation.y, tiling.partner, 0))
            self._correlate_by_frequencies(spectrum, partner, correlation)
        if convolution:
            self._convolve_by_channels(spectrum, convolution)

    def _convolve_by_channels(self, spectrum: Spectrum, job: Convolve) -> None:
        plan, width = self.plan, self.tile.width
        is_repeated = plan.parts > thresholds.MOST_FILTER_REPEATS * math.ceil(self.outputs / width)
        shared = self.spectra.shared_filters(job.weights, width) if is_repeated and self.has_small_filters else None
        for block, own in plan.split_both(self.outputs, width, self.block_channels, self.batch_tiles):
            if shared:
                filters = shared._replace(data=shared.data + block.first * self.inputs)
            else:
                filters = self.spectra.own_filters(block, job.weights, width)
            self._convolve(block, from_row(spectrum, own.first), filters, job, Tiles.of(own))
