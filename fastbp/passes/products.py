"""Schedules A·W, the matrix product of a layer with its weights.

Small weights are shared, and each part takes its own samples, which lets the product join a loop over samples. Large
weights are split among the parts instead, so that none is read more than once.
"""

import math
from collections.abc import Callable

import numpy as np

from fastbp.kernels import dots, matmul, sums
from fastbp.kernels.matmul import Left, Packing, Result, Right, Sizes
from fastbp.kernels.transposing import Stack, transpose
from fastbp.passes.elementwise import NOTHING, Epilogue, finish_in_place
from fastbp.passes.operands import LEAST_ROWS, View, Weights, blocked, choose_tile, steps, unpacked
from fastbp.passes.reductions import LINE, Shares, padded
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Reference, Tensor, reference
from fastbp.simd.bridge import Index
from fastbp.simd.cpu import CPU
from fastbp.simd.values import Shape

FEW_ROWS = 16  # too few to repay packing the weights
FEW_COLUMNS = 4  # too few to fill a vector
DOT_DEPTH = 32  # for each of the few, to repay adding up the lanes of dot products


class _Product:
    """C = epilogue(A·W), by one of several schedules."""

    def __init__(self, plan: Plan, a: View, weights: Weights, c: View, epilogue: Epilogue) -> None:
        self.plan, self.a, self.weights, self.c, self.epilogue = plan, a, weights, c, epilogue
        self.rows, self.depth, self.columns = plan.batch * len(a.rows), weights.total_depth, weights.columns
        self.tile = choose_tile(plan.dtype, self.rows, self.columns, a.depthwise)
        self.flops = 2 * weights.groups * self.rows * self.depth * self.columns
        self.is_small = self.depth * self.columns * plan.dtype.itemsize <= CPU.block_bytes
        can_stay = weights.is_matrix and not (weights.transposed or a.depthwise or plan.keeps_weights)
        self.reads_in_place = can_stay and self.rows <= (2 * FEW_ROWS * plan.parts if self.is_small else FEW_ROWS)

    def _in_place(self, offset: Index) -> Right:
        return unpacked(self.weights.data + offset, self.weights.stride, self.columns, self.tile)

    def _sizes(self, rows: Index, columns: Index, depth: Index, most_depth: int) -> Sizes:
        if self.is_small or not self.reads_in_place:
            return blocked(self.plan, self.tile, self.weights.groups, rows, columns, depth, most_depth)
        # W comes from memory, so it is read along a few whole rows at a time.
        streams = 128 if self.columns * self.plan.dtype.itemsize <= 2048 else 32
        return Sizes(1, rows, columns, depth, streams, padded(self.columns, self.tile.width))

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
        if self.reads_in_place:
            b = self._in_place(0)
        elif weights.packed_size(width) * plan.dtype.itemsize <= CPU.block_bytes and not plan.keeps_weights:
            # Packing small weights costs each part less than fetching them from the others' caches.
            b = weights.pack_whole(plan.each_part(self.columns), Shares(plan, weights.packed_size(width)).own, width)
        else:
            b = weights.pack_shared(plan, plan.before(self.columns, width), width)
        block = plan.rows(per_sample, math.ceil((self.a.tensor.size + self.c.tensor.size) / per_sample), LEAST_ROWS)
        size = self._sizes(block.count, self.columns, self.depth, self.depth)
        self._multiply(block, b, block.samples, block.first, 0, size, self.flops)

    def by_columns(self) -> None:
        """Each part takes all samples through its own columns of W."""
        plan, tile, depth = self.plan, self.tile, self.depth
        chunk = self._sizes(self.rows, self.columns, depth, depth).column_block
        kept = plan.keeps_weights and self.weights.pack_shared(plan, plan.before(self.columns, tile.width), tile.width)
        for block, own in plan.split_both(self.columns, tile.width, chunk, self.rows):
            if self.reads_in_place:
                b = self._in_place(block.first)
            elif kept:
                b = kept._replace(data=kept.data + block.first * depth)
            else:
                b = self.weights.pack_whole(block, plan.scratch(block.capacity * depth), tile.width)
            size = self._sizes(len(own), block.count, depth, depth)
            self._multiply(block, b, plan.batch, own.start, block.first, size, self.flops * len(own) / self.rows)

    def by_depth(self) -> None:
        """Each part takes its own rows of W, whose gradient and update are its work too, so they stay in its cache."""
        plan, a, tile, columns, y = self.plan, self.a, self.tile, self.columns, self.c.tensor
        block = plan.split(self.depth, LINE, chunk=max(128, CPU.block_bytes // (columns * plan.dtype.itemsize)))
        if self.reads_in_place:
            b = self._in_place(block.first * columns)
        else:
            b = Right(plan.scratch(block.capacity * padded(columns, tile.width)), tile.width, block.capacity)
            packing = Packing(1, np.zeros(2, np.int64), block.count, columns, columns, tile.width, block.capacity)
            own_rows = self.weights.data + block.first * columns
            block.call(matmul.pack, own_rows, b.data, packing, moved=2 * self.depth * columns)
        shares = Shares(plan, self.rows * columns)
        left = Left(a.tensor.data, a.row_table(plan.batch), reference(a.columns) + block.first)
        result = Result(shares.own, steps(self.rows, columns), 0, block.resumed)
        size = self._sizes(self.rows, columns, block.count, block.capacity)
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

    def _dots(self, block: Block, many: dots.Factor, few: dots.Factor, out: Reference) -> None:
        # Either tile's sums and operands fill 16 registers at most.
        tile = Shape(*((8, 1) if few.count == 1 else (6, 2)), CPU.lanes(self.plan.dtype))
        block.call(dots.dot_products, tile, many, few, out, self.depth, flops=self.flops)
        finish_in_place(self.plan, self.c.tensor, self.epilogue)

    def by_dots_with_columns(self) -> None:
        """For a few columns: each part takes its own rows of A along each column of W."""
        plan, a, depth, columns, w = self.plan, self.a.tensor, self.depth, self.columns, self.weights.data
        if columns > 1 and not self.weights.transposed:
            source, w = w, Shares(plan, depth * columns).own
            plan.each_part(1).call(transpose, Stack(source, 0, columns), Stack(w, 0, depth), 1, depth, columns)
        block = plan.pixels(a, least=24)
        own_rows = dots.Factor(block.of(a), block.count, columns)
        self._dots(block, own_rows, dots.Factor(w, columns, 1), block.of(self.c.tensor))

    def by_dots_with_rows(self) -> None:
        """For a few rows and weights that lie transposed: each part takes its own columns of W along each row of A."""
        block = self.plan.split(self.columns, LINE if self.columns >= 4 * LINE * self.plan.parts else 1)
        own_columns = dots.Factor(self.weights.data + block.first * self.depth, block.count, 1)
        rows = dots.Factor(self.a.tensor.data, self.rows, self.columns)
        self._dots(block, own_columns, rows, self.c.tensor.data + block.first)

    def schedule(self) -> Callable[[], None]:
        """The one that suits these shapes."""
        plan, a, w, rows, depth, columns = self.plan, self.a, self.weights, self.rows, self.depth, self.columns
        is_plain = w.is_matrix and a.is_matrix and self.c.is_whole
        if is_plain and columns <= min(FEW_COLUMNS, depth / DOT_DEPTH):
            return self.by_dots_with_columns
        if is_plain and w.transposed and rows <= 2 * FEW_ROWS and not plan.keeps_weights:
            if rows <= depth / DOT_DEPTH and (rows <= FEW_ROWS / 2 or columns < LINE * plan.parts):
                return self.by_dots_with_rows
            if not self.is_small:
                return self.by_transposes
        if w.groups > 1 or a.depthwise or self.is_small:
            return self.by_rows
        is_narrow = is_plain and columns <= 512 and not (w.transposed or plan.keeps_weights)
        if (self.reads_in_place or is_narrow) and self.c.is_whole and 1 < plan.parts <= depth / (2 * rows):
            return self.by_depth
        return self.by_columns if 4 * depth * columns > plan.batch * a.tensor.size else self.by_rows


def product(plan: Plan, a: View, weights: Weights, c: View, epilogue: Epilogue) -> None:
    """C = epilogue(A·W)"""
    add_calls = _Product(plan, a, weights, c, epilogue).schedule()
    add_calls()
