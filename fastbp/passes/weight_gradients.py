"""Schedules Aᵀ·δ, the matrix product that gives the gradient of a layer's weights.

Each part sums a small gradient over its own samples. A large one is split among the parts instead.
"""

import math

from fastbp.kernels import matmul
from fastbp.kernels.matmul import Left, Result
from fastbp.passes.elementwise import NOTHING
from fastbp.passes.operands import AHEAD, LEAST_ROWS, View, Weights, blocked, choose_tile, grid, steps, unpacked
from fastbp.passes.reductions import LINE, Shares
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor, reference
from fastbp.simd.cpu import CPU

TRANSPOSED_DEPTH_BLOCK = 128  # each term of Aᵀ takes a cache line


def weight_gradient(plan: Plan, a: View, delta: Tensor, out: Reference) -> None:
    """out = Aᵀ·δ, group by group, as one (A's columns, δ's channels) matrix."""
    if delta.channels == 1 and a.is_matrix and a.channels >= LINE:  # one column is also one row: δᵀ·A fills the vectors
        return _gradient_by_samples(plan, View.of(delta), a.tensor, out)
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
    rows, filters = len(a.columns), delta.channels
    columns = filters // a.groups
    tile = choose_tile(plan.dtype, rows, columns, a.depthwise)
    block = plan.rows(len(a.rows), math.ceil((a.tensor.size + delta.size) / len(a.rows)), LEAST_ROWS)
    shares, ahead = Shares(plan, rows * filters), AHEAD if a.channels >= 2 * LINE and not a.depthwise else None
    depths = reference(a.row_table(block.samples)) + block.first
    left = Left(a.tensor.at(block.sample), a.columns, depths, a.channels, ahead)
    right = unpacked(block.of(delta), filters, columns, tile, columns)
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
    pixel_table, flops = a.row_table(plan.batch) // a.tensor.channels * LINE, 2 * depth * a.channels * filters
    for block, taps in plan.split_both(a.channels, LINE, 12 * LINE, rows=len(a.taps)):
        strips = plan.scratch(block.capacity * pixels)
        Weights(a.tensor.data, steps(1), pixels, a.channels, a.tensor.channels).pack_whole(block, strips, LINE)
        channel_table = grid(steps(block.capacity // LINE, pixels * LINE), steps(LINE))
        size = blocked(plan, tile, 1, block.count, filters, depth, TRANSPOSED_DEPTH_BLOCK if len(a.taps) > 1 else depth)
        for tap in taps:
            left = Left(strips + int(a.taps[tap]) // a.tensor.channels * LINE, channel_table, pixel_table, 0, AHEAD)
            result = Result(out + (block.first + tap * a.channels) * filters, steps(block.capacity, filters))
            block.call(matmul.multiply, tile, left, right, result, size, NOTHING.finish(plan.dtype), flops=flops)
