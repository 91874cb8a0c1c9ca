"""Schedules A·W, the matrix product of a layer with its weights.

Small weights are shared, and each part takes its own samples, which lets the product join a loop over samples. Large
weights are split among the parts instead, so that none is read more than once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fastbp.kernels import dots, matmul, sums
from fastbp.kernels.matmul import Extents, Left, Packing, Result, Right
from fastbp.kernels.transposing import Stack, transpose
from fastbp.lowering import mixing, thresholds
from fastbp.lowering.epilogues import NOTHING, Epilogue, finish_in_place
from fastbp.lowering.operands import (
    Piece,
    Weights,
    add_product,
    blocked,
    can_skip,
    choose_tile,
    skipping_width,
    steps,
    unpacked,
)
from fastbp.lowering.shares import Shares, padded
from fastbp.lowering.thresholds import LINE
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Reference, Tensor, reference
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU
from fastbp.simd.values import TileShape


class _Product:
    """C = epilogue(A·W), by one of several schedules. Only those by rows and by columns take it in several pieces."""

    def __init__(self, plan: Plan, pieces: Sequence[Piece], weights: Weights, epilogue: Epilogue, samples: int) -> None:
        a, c, taps = pieces[0]
        self.plan = plan
        self.a, self.weights, self.c = a, weights, c
        self.pieces = pieces
        self.is_whole = taps is None
        self.epilogue = epilogue
        self.per_sample = sum(len(piece.a.rows) for piece in pieces)
        self.least_samples = samples
        self.batch_rows = plan.batch * self.per_sample
        self.rows = plan.most(self.batch_rows)
        self.depth = weights.total_depth
        self.columns = weights.columns
        self.tile = choose_tile(plan.dtype, self.rows, self.columns, a.depthwise)
        self.flops = 2 * weights.groups * self.rows * self.depth * self.columns
        self.is_small = self.depth * self.columns * plan.dtype.itemsize <= CPU.block_bytes
        can_stay = weights.is_matrix and not (weights.transposed or a.depthwise or plan.folds_constants)
        self.reads_in_place = can_stay and self.rows <= (
            2 * thresholds.FEW_ROWS * plan.parts if self.is_small else thresholds.FEW_ROWS
        )
        self.mixes = mixing.pays(plan, self.tile, mixing.Call(self.rows, self.columns, self.depth))
        self.growth = thresholds.MIXED_GROWTH if self.mixes else 1
        self.is_plain = self.is_whole and weights.is_matrix and a.is_matrix and c.is_whole

    def _can_skip(self, rows: int, columns: int) -> bool:
        """Where a call gets up to so many."""
        is_worthy = (
            self.is_plain and not self.reads_in_place and self.depth * self.columns >= thresholds.SKIPPING_WEIGHTS
        )
        return is_worthy and can_skip(self.plan, self.tile, rows, columns, self.depth)

    def _in_place(self, offset: Index) -> Right:
        return unpacked(self.weights.data + offset, self.weights.stride, self.columns, self.tile)

    def _sizes(self, rows: Index, columns: Index, depth: Index, most_depth: int) -> Extents:
        if self.is_small or not self.reads_in_place:
            return blocked(self.plan, self.tile, self.weights.groups, rows, columns, depth, most_depth)
        # W comes from memory, so it is read along a few whole rows at a time.
        streams = (
            thresholds.SHORT_STREAMS
            if self.columns * self.plan.dtype.itemsize <= thresholds.SHORT_ROW_BYTES
            else thresholds.LONG_STREAMS
        )
        return Extents(1, rows, columns, depth, streams, padded(self.columns, self.tile.width))

    def _multiply(self, piece: Piece, block: Block, b: Right, rows: Block, columns: Block) -> None:
        """Adds the call for these rows and columns of a piece to the block's loop."""
        (a, c, taps), weights = piece, self.weights
        if taps is not None:
            b = b._replace(stride=piece.chosen(b.stride))
        depth, step = len(a.columns), self.columns if weights.groups > 1 else 0
        left = Left(a.tensor.at(rows.sample), reference(a.row_table(rows.samples)) + rows.first, a.columns, a.channels)
        c_rows = reference(c.row_table(rows.samples)) + rows.first
        result = Result(c.tensor.at(rows.sample) + columns.first, c_rows, step)
        size = self._sizes(rows.count, columns.count, depth, depth)
        finish = self.epilogue.finish(self.plan.dtype, rows.sample, columns.first)
        flops = 2 * weights.groups * self.plan.capacity * len(a.rows) * depth * self.columns * rows.portion
        skips = self._can_skip(rows.capacity, columns.capacity)
        mixes = mixing.Call(rows.capacity, columns.capacity, depth) if a.has_whole_lines else None
        operands = self.tile, left, b, result, size, finish
        add_product(block, *operands, fused=self.epilogue.bodies, flops=flops, skips=skips, mixes=mixes)

    def _packs_for_each_part(self) -> bool:
        """Packing small weights costs less than fetching them from the others' caches, but transposing them may not."""
        plan = self.plan
        is_small = self.weights.packed_size(self.tile.width) * plan.dtype.itemsize <= CPU.block_bytes
        has_few_rows = plan.parts > thresholds.FEW_PARTS and self.rows < thresholds.FEW_ROWS * plan.parts
        return is_small and not plan.folds_constants and not (self.weights.transposed and has_few_rows)

    def by_rows(self) -> None:
        """Each part takes its own samples through all of W."""
        plan, weights, width = self.plan, self.weights, self.tile.width
        if self.reads_in_place:
            b = self._in_place(0)
        elif self._packs_for_each_part():
            b = weights.pack_whole(plan.each_part(self.columns), Shares(plan, weights.packed_size(width)).own, width)
        else:
            b = weights.pack_shared(plan, plan.split(self.columns, width), width)
        sample_size = self.a.tensor.size + self.c.tensor.size
        least_samples = max(self.least_samples, self.growth * thresholds.LEAST_ROWS / self.per_sample)
        for piece in self.pieces:
            per_sample = len(piece.a.rows)
            block = plan.rows(per_sample, math.ceil(sample_size / per_sample), math.ceil(least_samples * per_sample))
            self._multiply(piece, block, b, block, Block(plan, block.loop, 0, self.columns, self.columns))

    def by_columns(self) -> None:
        """Each part takes all samples through its own columns of W."""
        plan, tile, depth = self.plan, self.tile, self.depth
        chunk = self._sizes(self.rows, self.columns, depth, depth).column_block * self.growth
        kept = plan.folds_constants and self.weights.pack_shared(plan, plan.split(self.columns, tile.width), tile.width)
        grain = skipping_width(plan) if self._can_skip(self.rows, self.columns // plan.parts) else tile.width
        # All pieces use the same columns of W, so they are shared out by whole samples.
        for block, own in plan.split_both(self.columns, grain, chunk, self.batch_rows if self.is_whole else plan.batch):
            if self.reads_in_place:
                b = self._in_place(block.first)
            elif kept:
                b = kept._replace(data=kept.data + block.first * depth)
            else:
                b = self.weights.pack_whole(block, plan.scratch(block.capacity * depth), tile.width)
            for piece in self.pieces:
                each = 1 if self.is_whole else len(piece.a.rows)
                rows = replace(own, first=own.first * each, count=own.count * each, samples=plan.capacity)
                self._multiply(piece, block, b, rows, block)

    def by_depth(self) -> None:
        """Each part takes its own rows of W, whose gradient and update are its work too, so they stay in its cache."""
        plan, a, tile, columns, y = self.plan, self.a, self.tile, self.columns, self.c.tensor
        cached_rows = CPU.block_bytes // (columns * plan.dtype.itemsize)
        block = plan.split(self.depth, LINE, chunk=max(thresholds.LEAST_DEPTH_CHUNK, cached_rows))
        if self.reads_in_place:
            b = self._in_place(block.first * columns)
        else:
            b = Right(plan.scratch(block.capacity * padded(columns, tile.width)), tile.width, block.capacity)
            packing = Packing(1, np.zeros(2, np.int64), block.count, columns, columns, tile.width, block.capacity)
            own_rows = self.weights.data + block.first * columns
            block.call(matmul.pack, own_rows, b.data, packing, moved=2 * self.depth * columns)
        shares = Shares(plan, self.rows * columns)
        left = Left(a.tensor.data, a.row_table(plan.capacity), reference(a.columns) + block.first)
        result = Result(shares.own, steps(self.rows, columns), 0, block.resumed)
        size = self._sizes(self.batch_rows, columns, block.count, block.capacity)
        skips = self._can_skip(self.rows, columns)
        mixes = mixing.Call(self.rows, columns, block.capacity) if a.has_whole_lines else None
        operands = tile, left, b, result, size, NOTHING.finish(plan.dtype)
        add_product(block, *operands, flops=self.flops, skips=skips, mixes=mixes)
        adding = plan.elements(y)
        own = adding.of(Tensor(shares.data, y.shape))
        adding.call(sums.sum_parts, own, shares.stride, block.parts, adding.of(y), adding.count)
        finish_in_place(plan, y, self.epilogue)

    def by_transposes(self) -> None:
        """Cᵀ = Wᵀ·Aᵀ, for a few rows and weights that lie transposed, which then need no packing."""
        plan, w, y = self.plan, self.weights, self.c.tensor
        rows, room, depth = self.batch_rows, self.rows, self.depth
        tile = choose_tile(plan.dtype, self.columns, room)
        block = plan.split(self.columns, LINE)
        a = Weights(self.a.tensor.data, steps(1), depth, room, depth, transposed=True)
        all_rows = Block(plan, block.loop, 0, rows, room)
        b = a.pack_whole(all_rows, plan.scratch(a.packed_size(tile.width)), tile.width)
        left = Left(w.data + block.first * w.stride, steps(block.capacity, w.stride), steps(depth))
        result = Result(plan.scratch(block.capacity * room), steps(block.capacity, room))
        size = blocked(plan, tile, 1, block.count, rows, depth, depth)
        add_product(block, tile, left, b, result, size, NOTHING.finish(plan.dtype), flops=self.flops)
        stacks = Stack(result.data, 0, room), Stack(y.data + block.first, 0, self.columns)
        block.call(transpose, *stacks, 1, block.count, rows)
        finish_in_place(plan, y, self.epilogue)

    def _dots(self, block: Block, many: dots.Factor, few: dots.Factor, out: Reference) -> None:
        # Either tile's sums and operands fill 16 registers at most.
        tile = TileShape(*((8, 1) if few.count == 1 else (6, 2)), CPU.lanes(self.plan.dtype))
        block.call(dots.dot_products, tile, many, few, out, self.depth, flops=self.flops)
        finish_in_place(self.plan, self.c.tensor, self.epilogue)

    def by_dots_with_columns(self) -> None:
        """For a few columns: each part takes its own rows of A along each column of W."""
        plan, a, depth, columns, w = self.plan, self.a.tensor, self.depth, self.columns, self.weights.data
        if columns > 1 and not self.weights.transposed:
            source, w = w, Shares(plan, depth * columns).own
            plan.each_part(1).call(transpose, Stack(source, 0, columns), Stack(w, 0, depth), 1, depth, columns)
        block = plan.pixels(a, least=thresholds.LEAST_DOT_ROWS)
        own_rows = dots.Factor(block.of(a), block.count, columns)
        self._dots(block, own_rows, dots.Factor(w, columns, 1), block.of(self.c.tensor))

    def by_dots_with_rows(self) -> None:
        """For a few rows and weights that lie transposed: each part takes its own columns of W along each row of A."""
        block = self.plan.split(self.columns, LINE if self.columns >= 4 * LINE * self.plan.parts else 1)
        own_columns = dots.Factor(self.weights.data + block.first * self.depth, block.count, 1)
        rows = dots.Factor(self.a.tensor.data, self.batch_rows, self.columns)
        self._dots(block, own_columns, rows, self.c.tensor.data + block.first)

    def schedule(self) -> Callable[[], None]:
        """The one that suits these shapes."""
        plan, a, w, rows, depth, columns = self.plan, self.a, self.weights, self.rows, self.depth, self.columns
        if self.is_plain and columns <= min(thresholds.FEW_COLUMNS, depth / thresholds.DOT_DEPTH):
            return self.by_dots_with_columns
        if self.is_plain and w.transposed and rows <= 2 * thresholds.FEW_ROWS and not plan.folds_constants:
            if rows <= depth / thresholds.DOT_DEPTH and (
                rows <= thresholds.FEW_ROWS / 2 or columns < LINE * plan.parts
            ):
                return self.by_dots_with_rows
            if not self.is_small:
                return self.by_transposes
        if w.groups > 1 or a.depthwise or self.is_small:
            return self.by_rows
        is_narrow = (
            self.is_plain and columns <= thresholds.NARROW_COLUMNS and not (w.transposed or plan.folds_constants)
        )
        fills_c = self.is_whole and self.c.is_whole
        if (self.reads_in_place or is_narrow) and fills_c and 1 < plan.parts <= depth / (2 * rows):
            return self.by_depth
        return self.by_columns if 4 * depth * columns > plan.capacity * a.tensor.size else self.by_rows


def product(plan: Plan, pieces: Sequence[Piece], weights: Weights, epilogue: Epilogue, samples: int = 1) -> None:
    """C = epilogue(A·W). If it can, it gives each call at least so many samples."""
    add_calls = _Product(plan, pieces, weights, epilogue, samples).schedule()
    add_calls()
