"""Schedules the matrix products of a layer: A·W with its weights, and Aᵀ·δ for their gradient.

Small weights are packed once and shared, and each part takes its own samples, which lets the product join a loop
over samples. Large weights are split among the parts instead, so that none is read or summed more than once.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from fastbp.kernels import matmul, sums
from fastbp.kernels.matmul import Left, Packing, Result, Right, Sizes
from fastbp.kernels.transposing import Stack, transpose
from fastbp.passes.elementwise import NOTHING, Epilogue, finish_in_place, staged
from fastbp.passes.reductions import LINE, Shares, padded
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Reference, Tensor, reference
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU
from fastbp.simd.values import Shape

DEPTH_BLOCK = 512
TRANSPOSED_DEPTH_BLOCK = 128  # for Aᵀ, of which each term takes a cache line
AHEAD = 8
PRIVATE_BYTES = 2**16  # weights up to this size cost each part less to pack for itself than to fetch from others
FEW_ROWS = 16
LEAST_ROWS = 64  # that a call should get, to repay reading the weights


def steps(count: int, stride: int = 1) -> np.ndarray:
    return np.arange(count, dtype=np.int64) * stride


def grid(*axes: np.ndarray) -> np.ndarray:
    """Every sum of one offset from each axis, the last varying fastest."""
    return sum(np.ix_(*axes), np.int64(0)).ravel()


@dataclass(frozen=True)
class View:
    """A batch as a matrix: element (p, q) of group g lies at rows[p] + taps[q // channels] + q % channels + g·channels
    in its sample. Depthwise, a column is a tap alone, and holds a vector of all the channels."""

    tensor: Tensor
    rows: np.ndarray
    channels: int
    taps: np.ndarray = field(default_factory=lambda: steps(1))
    groups: int = 1
    depthwise: bool = False

    @staticmethod
    def of(tensor: Tensor) -> "View":
        return View(tensor, steps(tensor.pixels, tensor.channels), tensor.channels)

    @property
    def columns(self) -> np.ndarray:
        return self.taps if self.depthwise else grid(self.taps, steps(self.channels))

    @property
    def is_whole(self) -> bool:
        """Whether its rows are the tensor's pixels, in order."""
        return np.array_equal(self.rows, steps(self.tensor.size // self.channels, self.channels))

    def row_table(self, samples: int) -> np.ndarray:
        return np.append(grid(steps(samples, self.tensor.size), self.rows), steps(AHEAD, 0))


@dataclass(frozen=True)
class Weights:
    """W[g, (t, k), j] = data[g·step + taps[t] + k·stride + j], or + j·stride + k if transposed."""

    data: Reference
    taps: np.ndarray
    depth: int  # of one tap
    columns: int
    stride: int
    transposed: bool = False
    groups: int = 1
    step: int = 0

    @property
    def total_depth(self) -> int:
        return len(self.taps) * self.depth

    def pack(self, block: Block, panels: Reference, width: int, targets: np.ndarray, spread: int) -> None:
        """Packs the block's columns. `targets` tells where each tap of each group starts in a panel."""
        offsets = np.stack([grid(steps(self.groups, self.step), self.taps), targets], axis=1)
        packing = Packing(len(offsets), offsets, self.depth, block.count, self.stride, width, spread)
        source = self.data + block.first * (self.stride if self.transposed else 1)
        moved = 2 * len(offsets) * self.depth * self.columns
        block.call(matmul.pack_transposed if self.transposed else matmul.pack, source, panels, packing, moved=moved)

    def pack_whole(self, block: Block, panels: Reference, width: int) -> Right:
        """Packs the block's columns with all taps in each panel."""
        step = padded(self.columns, width) * self.total_depth
        targets = grid(steps(self.groups, step), steps(len(self.taps), self.depth * width))
        self.pack(block, panels, width, targets, self.total_depth)
        return Right(panels, width, self.total_depth, step)

    def packed_size(self, width: int) -> int:
        return self.groups * padded(self.columns, width) * self.total_depth

    def pack_shared(self, plan: Plan, block: Block, width: int) -> Right:
        """Packs all the columns, each part some, for every part to read."""
        panels = plan.buffer(self.packed_size(width))
        return self.pack_whole(block, panels + block.first * self.total_depth, width)._replace(data=panels)


def choose_tile(dtype: np.dtype, rows: int, columns: int, depthwise: bool = False) -> Shape:
    """The tile that wastes least, counting multiply-adds and loads alike."""
    lanes = CPU.lanes(dtype)
    if depthwise:
        return matmul.Depthwise(*CPU.tiles[-1], lanes)

    def cost(tile: Shape) -> float:
        per_step = tile.rows * tile.vectors + 0.4 * (tile.rows + tile.vectors)
        preference = 1 if (tile.rows, tile.vectors) == CPU.tiles[0] else 1.08  # fewer variants to compile
        return math.ceil(rows / tile.rows) * math.ceil(columns / tile.width) * per_step * preference

    return min((Shape(*tile, lanes) for tile in CPU.tiles), key=cost)


def blocked(plan: Plan, tile: Shape, groups: int, rows: Index, columns: Index, depth: Index, most_depth: int) -> Sizes:
    """Sizes whose blocks of B fit the core's cache, for a depth of up to `most_depth`."""
    depth_block = math.ceil(most_depth / math.ceil(most_depth / DEPTH_BLOCK)) if most_depth else 1
    panels = max(1, CPU.block_bytes // (depth_block * tile.width * plan.dtype.itemsize))
    return Sizes(groups, rows, columns, depth, depth_block, panels * tile.width)


class _Product:
    """C = epilogue(A·W), by one of four schedules."""

    def __init__(self, plan: Plan, a: View, weights: Weights, c: View, epilogue: Epilogue) -> None:
        self.plan, self.a, self.weights, self.c, self.epilogue = plan, a, weights, c, epilogue
        self.rows, self.depth, self.columns = plan.batch * len(a.rows), weights.total_depth, weights.columns
        self.tile = choose_tile(plan.dtype, self.rows, self.columns, a.depthwise)
        self.flops = 2 * weights.groups * self.rows * self.depth * self.columns

    def _multiply(
        self, block: Block, b: Right, samples: int, row: Index, column: Index, size: Sizes, flops: float
    ) -> None:
        a, c, step = self.a, self.c, self.columns if self.weights.groups > 1 else 0
        left = Left(a.tensor.at(block.sample), reference(a.row_table(samples)) + row, a.columns, a.channels)
        result = Result(c.tensor.at(block.sample) + column, reference(c.row_table(samples)) + row, step)
        finish, fused = self.epilogue.finish(self.plan.dtype, block.sample, column), self.epilogue.bodies
        block.call(matmul.multiply, self.tile, left, b, result, size, finish, flops=flops, fused=fused)

    def by_rows(self) -> None:
        """Each part takes its own samples through all of W."""
        plan, weights, width, per_sample = self.plan, self.weights, self.tile.width, len(self.a.rows)
        if weights.packed_size(width) * plan.dtype.itemsize <= PRIVATE_BYTES and not plan.keeps_weights:
            b = weights.pack_whole(plan.each_part(self.columns), Shares(plan, weights.packed_size(width)).own, width)
        else:
            b = weights.pack_shared(plan, plan.before(self.columns, width), width)
        block = plan.rows(per_sample, math.ceil((self.a.tensor.size + self.c.tensor.size) / per_sample), LEAST_ROWS)
        size = blocked(plan, self.tile, weights.groups, block.count, self.columns, self.depth, self.depth)
        self._multiply(block, b, block.samples, block.first, 0, size, self.flops)

    def by_columns(self) -> None:
        """Each part takes all samples through its own columns of W."""
        plan, tile, depth = self.plan, self.tile, self.depth
        chunk = blocked(plan, tile, 1, self.rows, self.columns, depth, depth).column_block
        kept = plan.keeps_weights and self.weights.pack_shared(plan, plan.before(self.columns, tile.width), tile.width)
        for block, own in plan.split_both(self.columns, tile.width, chunk, self.rows):
            if kept:
                b = kept._replace(data=kept.data + block.first * depth)
            else:
                b = self.weights.pack_whole(block, plan.scratch(block.capacity * depth), tile.width)
            size = blocked(plan, tile, 1, len(own), block.count, depth, depth)
            self._multiply(block, b, plan.batch, own.start, block.first, size, self.flops * len(own) / self.rows)

    def by_depth(self) -> None:
        """Each part takes its own rows of W, whose gradient and update are its work too, so they stay in its cache."""
        plan, a, tile, columns, y = self.plan, self.a, self.tile, self.columns, self.c.tensor
        block = plan.split(self.depth, LINE, chunk=max(128, CPU.block_bytes // (columns * plan.dtype.itemsize)))
        b = Right(plan.scratch(block.capacity * padded(columns, tile.width)), tile.width, block.capacity)
        packing = Packing(1, np.zeros(2, np.int64), block.count, columns, columns, tile.width, block.capacity)
        own_rows = self.weights.data + block.first * columns
        block.call(matmul.pack, own_rows, b.data, packing, moved=2 * self.depth * columns)
        shares = Shares(plan, self.rows * columns)
        left = Left(a.tensor.data + block.first, a.row_table(plan.batch), steps(block.capacity))
        result = Result(shares.own, steps(self.rows, columns), 0, block.resumed)
        size = blocked(plan, tile, 1, self.rows, columns, block.count, block.capacity)
        block.call(matmul.multiply, tile, left, b, result, size, NOTHING.finish(plan.dtype), flops=self.flops)
        adding = plan.elements(y)
        own = adding.of(Tensor(shares.data, y.shape))
        adding.call(sums.sum_parts, own, shares.stride, block.parts, adding.of(y), adding.count)
        finish_in_place(plan, y, self.epilogue)

    def by_transposes(self) -> None:
        """Cᵀ = Wᵀ·Aᵀ, for a few rows and weights that lie transposed, which then need no packing."""
        plan, rows, depth, w, y = self.plan, self.rows, self.depth, self.weights, self.c.tensor
        tile, block = choose_tile(plan.dtype, self.columns, rows), plan.split(self.columns, LINE)
        a = Weights(self.a.tensor.data, steps(1), depth, rows, depth, transposed=True)
        b = a.pack_whole(Block(plan, block.loop, 0, rows, rows), plan.scratch(a.packed_size(tile.width)), tile.width)
        left = Left(w.data + block.first * w.stride, steps(block.capacity, w.stride), steps(depth))
        result = Result(plan.scratch(block.capacity * rows), steps(block.capacity, rows))
        size = blocked(plan, tile, 1, block.count, rows, depth, depth)
        block.call(matmul.multiply, tile, left, b, result, size, NOTHING.finish(plan.dtype), flops=self.flops)
        stacks = Stack(result.data, 0, rows), Stack(y.data + block.first, 0, self.columns)
        block.call(transpose, *stacks, 1, block.count, rows)
        finish_in_place(plan, y, self.epilogue)


def product(plan: Plan, a: View, weights: Weights, c: View, epilogue: Epilogue) -> None:
    """C = epilogue(A·W)"""
    job, size = _Product(plan, a, weights, c, epilogue), weights.total_depth * weights.columns
    is_plain = len(weights.taps) == 1 and not (weights.taps.any() or a.taps.any() or plan.keeps_weights)
    if weights.groups > 1 or a.depthwise or size * plan.dtype.itemsize <= CPU.block_bytes:
        job.by_rows()
    elif is_plain and weights.transposed and job.rows <= FEW_ROWS and a.is_whole and c.is_whole:
        job.by_transposes()
    elif (
        is_plain
        and not weights.transposed
        and plan.parts > 1
        and 2 * plan.parts * job.rows <= job.depth
        and job.columns <= 512
    ):
        job.by_depth()
    else:
        (job.by_columns if 4 * size > plan.batch * a.tensor.size else job.by_rows)()


def weight_gradient(plan: Plan, a: View, delta: Tensor, out: Reference) -> None:
    """out = Aᵀ·δ, group by group, as one (A's columns, δ's channels) matrix."""
    size = len(a.columns) * delta.channels
    rows_each = plan.batch * len(a.rows) / plan.parts
    # How much of its cache a part may fill with a sum of its own: little, if it has few rows to add to it.
    # More, if packing A would not pay: it does where rows are few, or so far apart that they share cache sets.
    reads_in_place = len(a.taps) > 1 or (rows_each >= 6 * LEAST_ROWS and a.channels % 256)
    blocks = 0.1 if rows_each < LEAST_ROWS / 2 else 2 if reads_in_place else 1
    limit = blocks * CPU.block_bytes / plan.dtype.itemsize
    by_channels = size > limit and a.groups == 1 and not a.depthwise and a.channels >= LINE
    (_gradient_by_channels if by_channels else _gradient_by_samples)(plan, a, delta, out)


def _gradient_by_samples(plan: Plan, a: View, delta: Tensor, out: Reference) -> None:
    rows, filters, delta = len(a.columns), delta.channels, staged(plan, delta)
    columns = filters // a.groups
    tile = choose_tile(plan.dtype, rows, columns, a.depthwise)
    block = plan.rows(len(a.rows), math.ceil((a.tensor.size + delta.size) / len(a.rows)), LEAST_ROWS)
    shares, ahead = Shares(plan, rows * filters), AHEAD if a.channels >= 2 * LINE and not a.depthwise else None
    depths = reference(a.row_table(block.samples)) + block.first
    left = Left(a.tensor.at(block.sample), a.columns, depths, a.channels, ahead)
    right = Right(block.of(delta), filters, 1, columns)
    result = Result(shares.own if plan.parts > 1 else out, steps(rows, filters), columns, block.resumed)
    size = blocked(plan, tile, a.groups, rows, columns, block.count, TRANSPOSED_DEPTH_BLOCK)
    flops = 2 * plan.batch * delta.size * rows
    block.call(matmul.multiply, tile, left, right, result, size, NOTHING.finish(plan.dtype), flops=flops)
    if plan.parts > 1:
        shares.add_up(block.parts, out)


def _gradient_by_channels(plan: Plan, a: View, delta: Tensor, out: Reference) -> None:
    depth, filters, pixels = plan.batch * len(a.rows), delta.channels, plan.batch * a.tensor.pixels
    tile = choose_tile(plan.dtype, a.channels, filters)
    as_weights = Weights(delta.data, steps(1), depth, filters, filters)
    right = as_weights.pack_shared(plan, plan.split(filters, tile.width), tile.width)

    # Aᵀ is read down its columns, so each part first packs its channels into panels one cache line wide.
    block = plan.split(a.channels, LINE, chunk=12 * LINE)
    strips = plan.scratch(block.capacity * pixels)
    Weights(a.tensor.data, steps(1), pixels, a.channels, a.tensor.channels).pack_whole(block, strips, LINE)
    channel_table = grid(steps(block.capacity // LINE, pixels * LINE), steps(LINE))
    pixel_table = a.row_table(plan.batch) // a.tensor.channels * LINE
    size = blocked(plan, tile, 1, block.count, filters, depth, TRANSPOSED_DEPTH_BLOCK if len(a.taps) > 1 else depth)
    rows, flops = steps(block.capacity, filters), 2 * depth * a.channels * filters
    for index, tap in enumerate(a.taps.tolist()):
        left = Left(strips + tap // a.tensor.channels * LINE, channel_table, pixel_table, 0, AHEAD)
        result = Result(out + (block.first + index * a.channels) * filters, rows)
        block.call(matmul.multiply, tile, left, right, result, size, NOTHING.finish(plan.dtype), flops=flops)
