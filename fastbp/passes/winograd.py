"""Winograd convolution, in all three passes, for stride 1: 36 products give a 4×4 tile of a 3×3 convolution.

Forward, with ˆ for the transforms, ŷ = x̂·F̂ at each frequency. The input's gradient is the same computation on δ
with transposed filters, and the filters' gradient is x̂ᵀ·δ̂, which reuses δ̂. `tiling.py` has the transforms.

With small filters, a part takes a few tiles through all the steps. With large ones, the whole batch is transformed
first, and a part takes a few channels through the rest, so that F̂ is never stored whole.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastbp.kernels import matmul, sums, winograd
from fastbp.kernels.im2row import Axis
from fastbp.kernels.matmul import Finish, Left, Result, Right
from fastbp.kernels.winograd import Image, Spectrum
from fastbp.passes.elementwise import Epilogue
from fastbp.passes.operands import AHEAD, Weights, blocked, choose_tile, steps
from fastbp.passes.reductions import LINE, Shares, padded
from fastbp.passes.tiling import Tiling
from fastbp.runtime.plan import SPAN, Block, Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU

CHANNEL_BLOCK = 96
SPARE_ROWS = max(rows for rows, _ in CPU.tiles) - 1  # after each plane, for the micro-kernel's last tile


def _image(tensor: Tensor, cover: tuple[Axis, ...], sample: Index, first: Index = 0, channels: Index = None) -> Image:
    """A tensor under tiles; or some of its channels."""
    return Image(tensor.at(sample) + first, cover[0], cover[1], tensor.channels, channels or tensor.channels)


def _plane(size: int) -> int:
    """An odd number of cache lines, so that the frequencies of one tile fall in different cache sets."""
    return (math.ceil(size / LINE) | 1) * LINE


class Tiles(NamedTuple):
    first: Index
    count: Index
    capacity: int


class Convolve(NamedTuple):
    """y = epilogue(the input convolved with the weights)"""

    weights: Weights
    y: Tensor
    epilogue: Epilogue


class Correlate(NamedTuple):
    """out = the filters' gradient, if the input is δ and y is the convolution's own input."""

    y: Tensor
    out: Reference


class Passes:
    """The passes of one tiled convolution, from `inputs` channels to `outputs`."""

    def __init__(self, plan: Plan, tiling: Tiling, inputs: int, outputs: int) -> None:
        self.plan, self.tiling, self.inputs, self.outputs = plan, tiling, inputs, outputs
        self.tiles = plan.batch * tiling.count
        self.tile = choose_tile(plan.dtype, self.tiles, outputs)
        self.gradient_tile = choose_tile(plan.dtype, outputs, inputs)
        self.flops = 2 * tiling.frequencies * self.tiles * inputs * outputs
        filter_bytes = tiling.frequencies * inputs * outputs * plan.dtype.itemsize
        # Each part sums its own gradient spectrum, which is only worth it if that is small, or there are few parts.
        limit = 64 if plan.parts <= 2 and self.tiles >= 96 * plan.parts else 16 if plan.parts <= 16 else 4
        has_own_copy = filter_bytes <= limit * CPU.block_bytes
        self.is_large = not (has_own_copy and self.tiles >= 12 * plan.parts)
        tile_bytes = tiling.frequencies * (inputs + outputs) * plan.dtype.itemsize
        self.block_tiles = max(48, CPU.block_bytes // tile_bytes)

    def _spectrum(self, allocate: Callable[[int], Reference], tiles: int, channels: int) -> Spectrum:
        stride = padded(channels, CPU.lanes(self.plan.dtype))
        stride += LINE if stride % 256 == 0 else 0  # or a column would crowd into a few cache sets
        return self._planes(allocate, tiles, stride)

    def _planes(self, allocate: Callable[[int], Reference], rows: int, stride: int) -> Spectrum:
        plane = _plane((rows + SPARE_ROWS) * stride)
        return Spectrum(allocate(self.tiling.frequencies * plane), plane, stride)

    def _transform(self, block: Block, name: str, image: Image, out: Spectrum, first: Index, count: Index) -> None:
        y, x = self.tiling.transforms(name, transposed=name == "result")
        padding = np.zeros(1 if name == "filter" else image.x.size * image.stride, self.plan.dtype)
        block.call(winograd.to_spectrum, y, x, image, padding, out, first, count)

    def _whole_spectrum(self, x: Tensor) -> Spectrum:
        spectrum, block = self._spectrum(self.plan.buffer, self.tiles, self.inputs), self.plan.split(self.tiles)
        own = spectrum._replace(data=spectrum.data + block.first * spectrum.stride)
        self._transform(block, "source", _image(x, self.tiling.source, 0), own, block.first, block.count)
        return spectrum

    def _filter_spectrum(self, block: Block, weights: Weights, out: Reference, plane: int) -> None:
        """F̂ for the block's columns, in panels."""
        size = _plane(block.capacity * self.inputs)
        panels = self.plan.scratch(len(weights.taps) * size)
        weights.pack(block, panels, self.tile.width, steps(len(weights.taps), size), self.inputs)
        filters = self.tiling.filters(panels, size, SPAN * self.inputs)
        self._transform(block, "filter", filters, Spectrum(out, plane, 0), 0, 1)

    def _convolve(
        self, block: Block, x: Spectrum, filters: Right, y: Image, finish: Finish, tiles: Tiles, fused: tuple[str, ...]
    ) -> None:
        """y = finish(the inverse transform of x̂·F̂)"""
        plan, tiling = self.plan, self.tiling
        products = self._spectrum(plan.scratch, tiles.capacity, block.capacity if self.is_large else self.outputs)
        left = Left(x.data, x.stride, 1, x.plane, 2 * LINE)
        result = Result(products.data, products.stride, products.plane)
        size = blocked(plan, self.tile, tiling.frequencies, tiles.count, y.channels, self.inputs, self.inputs)
        flops = self.flops * (tiles.count / self.tiles if self.is_large else 1)
        block.call(matmul.multiply, self.tile, left, filters, result, size, Finish(), flops=flops)
        transforms = tiling.transforms("result")
        block.call(winograd.from_spectrum, *transforms, products, y, finish, tiles.first, tiles.count, fused=fused)

    def _correlate(self, block: Block, x: Spectrum, y: Image, tiles: Tiles, out: Spectrum, accumulate: Index) -> None:
        """out[frequency] = ŷᵀ·x̂, of (y's channels, inputs)"""
        channels = block.capacity if self.is_large else self.outputs
        spectrum, tile = self._spectrum(self.plan.scratch, tiles.capacity, channels), self.gradient_tile
        self._transform(block, "result", y, spectrum, tiles.first, tiles.count)
        left = Left(spectrum.data, 1, spectrum.stride, spectrum.plane, AHEAD)
        result = Result(out.data, self.inputs, out.plane, accumulate)
        size = blocked(self.plan, tile, self.tiling.frequencies, y.channels, self.inputs, tiles.count, tiles.capacity)
        right = Right(x.data, x.stride, 1, x.plane)
        block.call(matmul.multiply, tile, left, right, result, size, Finish(), flops=self.flops)

    def _filter_gradient(self, block: Block, spectrum: Spectrum, out: Reference, count: Index) -> None:
        transforms = self.tiling.gradient_transforms()
        filters = self.tiling.filters(out, self.inputs * self.outputs, count)
        block.call(winograd.from_spectrum, *transforms, spectrum, filters, Finish(), 0, 1)

    def run(self, x: Tensor, convolution: Convolve | None, correlation: Correlate | None) -> None:
        (self._by_channels if self.is_large else self._by_tiles)(x, convolution, correlation)

    def _by_tiles(self, x: Tensor, convolution: Convolve | None, correlation: Correlate | None) -> None:
        plan, tiling, width = self.plan, self.tiling, self.tile.width
        plane = _plane(padded(self.outputs, width) * self.inputs)
        if convolution:
            filters = Right(plan.buffer(tiling.frequencies * plane), width, self.inputs, plane)
            block = plan.before(self.outputs, width, CHANNEL_BLOCK)
            self._filter_spectrum(block, convolution.weights, filters.data + block.first * self.inputs, plane)
        share_plane = _plane((self.outputs + SPARE_ROWS) * self.inputs)
        shares = Shares(plan, tiling.frequencies * share_plane)
        for block in plan.blocks(tiling.count, self.block_tiles):
            tiles = Tiles(block.first, block.count, block.capacity)
            spectrum = self._spectrum(plan.scratch, block.capacity, self.inputs)
            self._transform(block, "source", _image(x, tiling.source, block.sample), spectrum, block.first, block.count)
            if correlation:
                image = _image(correlation.y, tiling.partner, block.sample)
                self._correlate(block, spectrum, image, tiles, Spectrum(shares.own, share_plane, 0), block.resumed)
            if convolution:
                image, epilogue = _image(convolution.y, tiling.target, block.sample), convolution.epilogue
                finish = epilogue.finish(plan.dtype, block.sample)
                self._convolve(block, spectrum, filters, image, finish, tiles, epilogue.bodies)
        if correlation:
            parts, block = block.parts, plan.after(self.inputs * self.outputs, LINE, chunk=64 * LINE)
            plane = _plane(block.capacity)
            total = Spectrum(plan.scratch(tiling.frequencies * plane), plane, 0)
            for frequency in range(tiling.frequencies):
                first_share = shares.data + frequency * share_plane + block.first
                out = total.data + frequency * total.plane
                block.call(sums.sum_parts, first_share, shares.stride, parts, out, block.count)
            self._filter_gradient(block, total, correlation.out + block.first, block.count)

    def _by_channels(self, x: Tensor, convolution: Convolve | None, correlation: Correlate | None) -> None:
        plan, tiling, spectrum = self.plan, self.tiling, self._whole_spectrum(x)
        if correlation:
            block = plan.split(self.outputs, LINE, CHANNEL_BLOCK)
            image = _image(correlation.y, tiling.partner, 0, block.first, block.count)
            total = self._planes(plan.scratch, block.capacity, self.inputs)
            self._correlate(block, spectrum, image, Tiles(0, self.tiles, self.tiles), total, 0)
            self._filter_gradient(block, total, correlation.out + block.first * self.inputs, block.count * self.inputs)
        if convolution:
            for block, own in plan.split_both(self.outputs, self.tile.width, CHANNEL_BLOCK, self.tiles):
                plane, epilogue = _plane(block.capacity * self.inputs), convolution.epilogue
                filters = Right(plan.scratch(tiling.frequencies * plane), self.tile.width, self.inputs, plane)
                self._filter_spectrum(block, convolution.weights, filters.data, plane)
                rows = spectrum._replace(data=spectrum.data + own.start * spectrum.stride)
                image = _image(convolution.y, tiling.target, 0, block.first, block.count)
                finish, tiles = epilogue.finish(plan.dtype, 0, block.first), Tiles(own.start, len(own), len(own))
                self._convolve(block, rows, filters, image, finish, tiles, epilogue.bodies)
