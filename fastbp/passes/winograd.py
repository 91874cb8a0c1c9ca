"""Winograd convolution, in all three passes, for stride 1: 36 products give a 4×4 tile of a 3×3 convolution.

Forward, with ˆ for the transforms, ŷ = x̂·F̂ at each frequency. The input's gradient is the same computation on δ
with flipped filters, and the filters' gradient is (x, transformed as a result would be)ᵀ·δ̂, which reuses δ̂.

With small filters, a part takes a few tiles through all the steps. With large ones, the whole batch is transformed
first, and a part takes a few channels through the rest, so that F̂ is never stored whole.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastbp.geometry import Convolution
from fastbp.kernels import matmul, sums, winograd
from fastbp.kernels.im2row import Axis
from fastbp.kernels.matmul import Finish, Left, Result, Right
from fastbp.kernels.winograd import Image, Spectrum
from fastbp.passes.cook_toom import Matrices, matrices
from fastbp.passes.elementwise import Epilogue
from fastbp.passes.products import AHEAD, Weights, blocked, choose_tile, steps
from fastbp.passes.reductions import LINE, Shares, padded
from fastbp.runtime.plan import SPAN, Block, Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU

# In multiply-adds of the matrix product, for each number in a spectrum.
IMAGE_COST, FILTER_COST = 8, 16
CHANNEL_BLOCK = 96
SPARE_ROWS = max(rows for rows, _ in CPU.tiles) - 1  # after each plane, for the micro-kernel's last tile


@dataclass(frozen=True)
class Tiling:
    """A convolution whose axes have dilation 1, and its transforms along them."""

    y: Axis
    x: Axis
    along_y: Matrices
    along_x: Matrices

    @property
    def frequencies(self) -> int:
        return self.along_y.image.inputs * self.along_x.image.inputs

    def tiles(self, axis: Axis, along: Matrices) -> int:
        return math.ceil(axis.out / along.result.outputs)

    @property
    def count(self) -> int:
        """Tiles in one sample."""
        return self.tiles(self.y, self.along_y) * self.tiles(self.x, self.along_x)

    def flipped(self) -> "Tiling":
        """The convolution that takes δ to the input's gradient."""
        y, x = (Axis(a.out, a.size, a.kernel, before=a.kernel - 1 - a.before) for a in (self.y, self.x))
        return Tiling(y, x, self.along_y, self.along_x)

    def image(self, tensor: Tensor, is_input: bool, sample: Index, first: Index = 0, channels: Index = None) -> Image:
        """The input under overlapping tiles, or the output under adjacent ones; or some of their channels."""
        y, x = (
            Axis(a.size if is_input else a.out, self.tiles(a, m), stride=m.result.outputs, before=a.before * is_input)
            for a, m in ((self.y, self.along_y), (self.x, self.along_x))
        )
        return Image(tensor.at(sample) + first, y, x, tensor.channels, channels or tensor.channels)

    def filters(self, data: Reference, stride: int, count: Index) -> Image:
        """Filters as one tile, whose pixels are the taps."""
        return Image(data, Axis(self.y.kernel, 1), Axis(self.x.kernel, 1), stride, count)


def choose(plan: Plan, conv: Convolution) -> Tiling | None:
    """The tiling with the least work, if it beats the direct product."""
    y, x, channels = conv.window
    if y.size == y.out == y.kernel == 1 and x.size % x.dilation == x.out % x.dilation == x.before % x.dilation == 0:
        # A dilated 1-D convolution is a plain one down the columns of an image `dilation` wide.
        sizes = x.size // x.dilation, x.out // x.dilation, x.kernel, x.stride, 1, x.before // x.dilation
        y, x = Axis(*sizes), Axis(x.dilation, x.dilation)
    if conv.groups > 1 or conv.taps == 1 or any(a.stride > 1 or a.dilation > 1 for a in (y, x)):
        return None
    inputs, outputs = padded(channels, CPU.lanes(plan.dtype)), padded(conv.filters, CPU.lanes(plan.dtype))

    def options(axis: Axis, other: Axis) -> list[Matrices]:
        # Two axes of 8 points would round worse than 1e-5.
        tiles = [1] if axis.kernel == 1 else [4, 6, 8] if other.kernel == 1 else [4, 6]
        return [matrices(tile, axis.kernel) for tile in tiles if tile > axis.kernel or tile == 1]

    def cost(tiling: Tiling) -> float:
        per_tile = channels * outputs + IMAGE_COST * (inputs + outputs)
        return tiling.frequencies * (plan.batch * tiling.count * per_tile + FILTER_COST * inputs * outputs)

    best = min(
        (Tiling(y, x, *pair) for pair in itertools.product(options(y, x), options(x, y))), key=cost, default=None
    )
    direct_cost = plan.batch * conv.positions * conv.taps * channels * outputs
    return best if best and min(channels, conv.filters) >= 8 and cost(best) < 0.8 * direct_cost else None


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
    """out = the gradient of the flipped, transposed filters, if y is that of the output."""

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
        self.is_large = filter_bytes > 16 * CPU.block_bytes or self.tiles < 12 * plan.parts
        tile_bytes = tiling.frequencies * (inputs + outputs) * plan.dtype.itemsize
        self.block_tiles = max(48 if filter_bytes > CPU.block_bytes else 24, CPU.block_bytes // tile_bytes)

    def _spectrum(self, allocate: Callable[[int], Reference], tiles: int, channels: int) -> Spectrum:
        stride = padded(channels, CPU.lanes(self.plan.dtype))
        stride += LINE if stride % 256 == 0 else 0  # or a column would crowd into a few cache sets
        return self._planes(allocate, tiles, stride)

    def _planes(self, allocate: Callable[[int], Reference], rows: int, stride: int) -> Spectrum:
        plane = _plane((rows + SPARE_ROWS) * stride)
        return Spectrum(allocate(self.tiling.frequencies * plane), plane, stride)

    def _transform(self, block: Block, name: str, image: Image, out: Spectrum, first: Index, count: Index) -> None:
        y, x = getattr(self.tiling.along_y, name), getattr(self.tiling.along_x, name)
        padding = np.zeros(1 if name == "filter" else image.x.size * image.stride, self.plan.dtype)
        block.call(winograd.to_spectrum, y, x, image, padding, out, first, count)

    def _whole_spectrum(self, x: Tensor) -> Spectrum:
        spectrum, block = self._spectrum(self.plan.buffer, self.tiles, self.inputs), self.plan.split(self.tiles)
        own = spectrum._replace(data=spectrum.data + block.first * spectrum.stride)
        self._transform(block, "image", self.tiling.image(x, True, 0), own, block.first, block.count)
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
        transforms = tiling.along_y.result, tiling.along_x.result
        block.call(winograd.from_spectrum, *transforms, products, y, finish, tiles.first, tiles.count, fused=fused)

    def _correlate(self, block: Block, x: Spectrum, y: Image, tiles: Tiles, out: Spectrum, accumulate: Index) -> None:
        """out[frequency] = ŷᵀ·x̂, of (y's channels, inputs)"""
        channels = block.capacity if self.is_large else self.outputs
        spectrum, tile = self._spectrum(self.plan.scratch, tiles.capacity, channels), self.gradient_tile
        self._transform(block, "result_adjoint", y, spectrum, tiles.first, tiles.count)
        left = Left(spectrum.data, 1, spectrum.stride, spectrum.plane, AHEAD)
        result = Result(out.data, self.inputs, out.plane, accumulate)
        size = blocked(self.plan, tile, self.tiling.frequencies, y.channels, self.inputs, tiles.count, tiles.capacity)
        right = Right(x.data, x.stride, 1, x.plane)
        block.call(matmul.multiply, tile, left, right, result, size, Finish(), flops=self.flops)

    def _filter_gradient(self, block: Block, spectrum: Spectrum, out: Reference, count: Index) -> None:
        transforms = self.tiling.along_y.filter_adjoint, self.tiling.along_x.filter_adjoint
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
            self._transform(block, "image", tiling.image(x, True, block.sample), spectrum, block.first, block.count)
            if correlation:
                image = tiling.image(correlation.y, False, block.sample)
                self._correlate(block, spectrum, image, tiles, Spectrum(shares.own, share_plane, 0), block.resumed)
            if convolution:
                image, epilogue = tiling.image(convolution.y, False, block.sample), convolution.epilogue
                finish = epilogue.finish(block.sample)
                self._convolve(block, spectrum, filters, image, finish, tiles, epilogue.bodies)
        if correlation:
            parts, block = block.parts, plan.after(self.inputs * self.outputs, LINE, chunk=64 * LINE)
            plane = _plane(block.capacity)
            total = Spectrum(plan.scratch(tiling.frequencies * plane), plane, 0)
            for frequency in range(tiling.frequencies):
                first_share, out = (
                    shares.data + frequency * share_plane + block.first,
                    total.data + frequency * total.plane,
                )
                block.call(sums.sum_parts, first_share, shares.stride, parts, out, block.count)
            self._filter_gradient(block, total, correlation.out + block.first, block.count)

    def _by_channels(self, x: Tensor, convolution: Convolve | None, correlation: Correlate | None) -> None:
        plan, tiling, spectrum = self.plan, self.tiling, self._whole_spectrum(x)
        if correlation:
            block = plan.split(self.outputs, LINE, CHANNEL_BLOCK)
            image = tiling.image(correlation.y, False, 0, block.first, block.count)
            total = self._planes(plan.scratch, block.capacity, self.inputs)
            self._correlate(block, spectrum, image, Tiles(0, self.tiles, self.tiles), total, 0)
            self._filter_gradient(block, total, correlation.out + block.first * self.inputs, block.count * self.inputs)
        if convolution:
            for block, own in plan.split_both(self.outputs, self.tile.width, CHANNEL_BLOCK, self.tiles):
                plane, epilogue = _plane(block.capacity * self.inputs), convolution.epilogue
                filters = Right(plan.scratch(tiling.frequencies * plane), self.tile.width, self.inputs, plane)
                self._filter_spectrum(block, convolution.weights, filters.data, plane)
                rows = spectrum._replace(data=spectrum.data + own.start * spectrum.stride)
                image = tiling.image(convolution.y, False, 0, block.first, block.count)
                finish, tiles = epilogue.finish(0, block.first), Tiles(own.start, len(own), len(own))
                self._convolve(block, rows, filters, image, finish, tiles, epilogue.bodies)
