"""The operands of a matrix product, and the tiles and blocks that it goes in."""

import math
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fastbp.kernels import matmul, mixed, skipping
from fastbp.kernels.matmul import Extents, Packing, Right
from fastbp.lowering import mixing, thresholds
from fastbp.lowering.shares import padded
from fastbp.runtime.fetching import ERRANDS
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Affine, Reference, Tensor
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU, PAIRS
from fastbp.simd.cursors import FixedStride
from fastbp.simd.values import TileShape


def steps(count: int, stride: int = 1) -> np.ndarray:
    return np.arange(count, dtype=np.int64) * stride


def grid(*axes: np.ndarray) -> np.ndarray:
    """Every sum of one offset from each axis, the last varying fastest."""
    return reduce(np.add.outer, axes).ravel()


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
    def of(tensor: Tensor) -> View:
        return View(tensor, steps(tensor.pixels, tensor.channels), tensor.channels)

    @property
    def columns(self) -> np.ndarray:
        return self.taps if self.depthwise else grid(self.taps, steps(self.channels))

    @property
    def is_whole(self) -> bool:
        """Whether its rows are the tensor's pixels, in order."""
        return np.array_equal(self.rows, steps(self.tensor.size // self.channels, self.channels))

    @property
    def is_matrix(self) -> bool:
        """Whether it is the tensor itself, with a row for each pixel."""
        return self.taps.tolist() == [0] and not self.depthwise and self.is_whole

    @property
    def has_whole_lines(self) -> bool:
        """Whether its columns are contiguous, a cache line at a time."""
        return not self.depthwise and (len(self.taps) == 1 or self.channels % thresholds.LINE == 0)

    def row_table(self, samples: int) -> np.ndarray:
        return np.concatenate([grid(steps(samples, self.tensor.size), self.rows), steps(matmul.AHEAD, 0)])


class Piece(NamedTuple):
    """Some rows of a product, which take these of the weights' taps, or else all."""

    a: View
    c: View
    taps: np.ndarray | None = None

    def chosen(self, stride: int) -> np.ndarray:
        """The offsets of its taps' rows among those of all the weights, which lie so far apart."""
        assert self.taps is not None
        tap_depth = 1 if self.a.depthwise else self.a.channels
        return grid(self.taps * tap_depth, steps(tap_depth)) * stride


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
    filled_depth: Index = None  # where only so much of `depth` is used

    @property
    def total_depth(self) -> int:
        return len(self.taps) * self.depth

    @property
    def is_matrix(self) -> bool:
        """Whether it is one matrix, of (total depth, columns) or the transpose."""
        in_order = np.array_equal(self.taps, steps(len(self.taps), self.depth * self.stride))
        return self.groups == 1 and in_order and (len(self.taps) == 1 or not self.transposed)

    def rows(self, block: Block) -> Weights:
        """The block's share of each tap's depth."""
        start = block.first * (1 if self.transposed else self.stride)
        return replace(self, data=self.data + start, filled_depth=block.count)

    def pack(self, block: Block, panels: Reference, width: int, targets: np.ndarray, spread: int) -> None:
        """Packs the block's columns. `targets` tells where each tap of each group starts in a panel."""
        offsets = np.stack([grid(steps(self.groups, self.step), self.taps), targets], axis=1)
        packing = Packing(
            len(offsets), offsets, self.filled_depth or self.depth, block.count, self.stride, width, spread
        )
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


def choose_tile(dtype: np.dtype, rows: int, columns: int, depthwise: bool = False) -> TileShape:
    """The tile that wastes least, counting multiply-adds and loads alike."""
    kind, sizes = (matmul.Depthwise, CPU.depthwise_tiles) if depthwise else (TileShape, CPU.tiles)
    row_cost = thresholds.DEPTHWISE_ROW_COST if depthwise else thresholds.LOAD_COST

    def cost(tile: TileShape) -> float:
        per_step = tile.rows * tile.vectors + row_cost * tile.rows + thresholds.LOAD_COST * tile.vectors
        preference = 1 if (tile.rows, tile.vectors) == sizes[0] else thresholds.RARE_TILE_COST
        return math.ceil(rows / tile.rows) * math.ceil(columns / tile.width) * per_step * preference

    return min((kind(*size, CPU.lanes(dtype)) for size in sizes), key=cost)


def blocked(
    plan: Plan, tile: TileShape, groups: int, rows: Index, columns: Index, depth: Index, most_depth: int
) -> Extents:
    """Extents whose blocks of B fit the core's cache, for a depth of up to `most_depth`."""
    depth_block = math.ceil(most_depth / math.ceil(most_depth / thresholds.DEPTH_BLOCK)) if most_depth else 1
    panels = max(1, CPU.block_bytes // (depth_block * tile.width * plan.dtype.itemsize))
    return Extents(groups, rows, columns, depth, depth_block, panels * tile.width)


def row_stride(tile: TileShape, stride: int) -> int:
    """For A's rows. A tall tile has too few registers for theirs, so each short stride gets a kernel of its own."""
    is_tall = tile.rows >= thresholds.TALL_TILE
    return FixedStride(stride) if is_tall and stride <= thresholds.MOST_FIXED_STRIDE else stride


def skipping_width(plan: Plan) -> int:
    return skipping.VECTORS * CPU.lanes(plan.dtype)


def can_skip(plan: Plan, tile: TileShape, rows: int, columns: int, depth: int) -> bool:
    """Whether a call on plain matrices of these sizes could gain by skipping A's zeros."""
    is_large = rows >= thresholds.SKIPPING_ROWS and depth >= thresholds.SKIPPING_DEPTH
    fills_sums = columns >= thresholds.SKIPPING_FILL * padded(columns, skipping_width(plan))
    return is_large and fills_sums and skipping.VECTORS % tile.vectors == 0


def add_product(
    block: Block, tile: TileShape, *operands: Any, skips: bool = False, mixes: mixing.Call | None = None, **profile: Any
) -> None:
    """Calls `multiply`; if it `skips`, the form that looks for zeros; and if it `mixes`, perhaps that on 16 bits."""
    plan, arguments = block.plan, (tile, *operands, ERRANDS)
    room = mixing.room_for(plan, tile, mixes) if mixes and mixing.pays(plan, tile, mixes) else None
    if skips:
        partial = plan.scratch(skipping.MOST_ROWS * skipping_width(plan))
        share = thresholds.SKIPPING_SHARE * (thresholds.MIXED_OVERHEAD / PAIRS.speed if room else 1)
        profile["fused"] = (*profile.get("fused", ()), "multiply_mixed") if room else profile.get("fused", ())
        block.call(skipping.multiply_skipping, *arguments, partial, share, room, **profile)
    elif room:
        block.call(mixed.multiply_mixed, *arguments, room, **profile)
    else:
        block.call(matmul.multiply, *arguments, **profile)


def unpacked(data: Reference, stride: int, columns: int, tile: TileShape, step: int = 0) -> Right:
    """A row-major B where it lies. Only fastbp's own memory has room after its end."""
    return Right(data, stride, 1, step, None if isinstance(data.base, Affine) and columns % tile.width else 1)
