"""Schedules Aᵀ·δ, the matrix product that gives the gradient of a layer's weights.

Each part sums a small gradient over its own samples. A large one is split among the parts instead.
"""

import math
from collections.abc import Iterator, Sequence

from fastbp.kernels.matmul import Left, Result, Right
from fastbp.kernels.transposing import Stack, transpose
from fastbp.lowering import mixing, thresholds
from fastbp.lowering.epilogues import NOTHING
from fastbp.lowering.operands import (
    Piece,
    View,
    Weights,
    add_product,
    blocked,
    can_skip,
    choose_tile,
    grid,
    steps,
    unpacked,
)
from fastbp.lowering.shares import Shares, odd_lines
from fastbp.lowering.thresholds import LINE
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Reference, Tensor, reference
from fastbp.simd.cpu import CPU
from fastbp.simd.values import TileShape


def weight_gradient(plan: Plan, a: View, delta: Tensor, out: Reference) -> None:
    """out = Aᵀ·δ, group by group, as one (A's columns, δ's channels) matrix."""
    if delta.channels == 1 and a.is_matrix and a.channels >= LINE:  # one column is also one row: δᵀ·A fills the vectors
        return gradient_by_samples(plan, [Piece(View.of(delta), a)], out)
    size = len(a.columns) * delta.channels
    limit = _own_sum_share(plan, a) * CPU.block_bytes / plan.dtype.itemsize
    tile = choose_tile(plan.dtype, a.channels, delta.channels)
    depth = plan.capacity * len(a.rows)
    skips = a.is_matrix and can_skip(plan, tile, a.channels // plan.parts, delta.channels, depth)
    if skips and size >= max(limit * thresholds.OWN_SUM_UNLESS_SKIPPING, thresholds.SKIPPING_WEIGHTS):
        _gradient_by_transposing(plan, tile, a.tensor, delta, out)
    elif size > limit and a.groups == 1 and not a.depthwise and a.channels >= LINE:
        _gradient_by_channels(plan, tile, a, delta, out)
    else:
        gradient_by_samples(plan, [Piece(a, View.of(delta))], out)


def _own_sum_share(plan: Plan, a: View) -> float:
    """Of a part's cache. Packing A pays where rows are few, or so far apart that they share cache sets."""
    rows_each = plan.capacity * len(a.rows) / plan.parts
    if rows_each < thresholds.LEAST_ROWS / 2:
        return thresholds.OWN_SUM_OF_FEW
    reads_in_place = len(a.taps) > 1 or (
        rows_each >= thresholds.UNPACKED_ROWS and a.channels % thresholds.CROWDED_STRIDE
    )
    return thresholds.OWN_SUM_IN_PLACE if reads_in_place else thresholds.OWN_SUM_PACKED


def gradient_by_samples(plan: Plan, pieces: Sequence[Piece], out: Reference, samples: int = 1) -> None:
    """out = Σ Aᵀ·C over the pieces, where C is δ. The first must have all the taps.

    Several pieces need a plan that goes by samples, and a call then gets at least so many.
    """
    whole, delta = pieces[0].a, pieces[0].c.tensor
    filters = delta.channels
    columns = filters // whole.groups
    tile = choose_tile(plan.dtype, len(whole.columns), columns, whole.depthwise)
    per_sample = len(whole.rows) if len(pieces) == 1 else 1
    pays = mixing.pays(plan, tile, mixing.Call(len(whole.columns), columns, plan.capacity * len(whole.rows), False))
    least = thresholds.LEAST_ROWS * (thresholds.MIXED_GROWTH if pays else 1) if len(pieces) == 1 else samples
    block = plan.rows(per_sample, math.ceil((whole.tensor.size + delta.size) / per_sample), least)
    shares = Shares(plan, len(whole.columns) * filters)
    fetches = 1 if whole.channels >= 2 * LINE and not whole.depthwise else None
    for number, piece in enumerate(pieces):
        a, rows = piece.a, len(piece.a.columns)
        depths = reference(a.row_table(block.samples)) + block.first
        left = Left(a.tensor.at(block.sample), a.columns, depths, a.channels, fetches)
        right = unpacked(block.of(delta), filters, columns, tile, columns)
        if len(pieces) > 1:
            right = right._replace(stride=piece.c.row_table(block.samples))
        targets = steps(rows, filters) if piece.taps is None else piece.chosen(filters)
        result = Result(shares.own if plan.parts > 1 else out, targets, columns, 1 if number else block.resumed)
        depth = block.count * (len(a.rows) // per_sample)
        size = blocked(plan, tile, a.groups, rows, columns, depth, thresholds.TRANSPOSED_DEPTH_BLOCK)
        flops = 2 * plan.capacity * len(a.rows) * filters * rows
        most_depth = block.capacity * (len(a.rows) // per_sample)
        mixes = mixing.Call(rows, columns, most_depth, is_along=False) if a.has_whole_lines else None
        add_product(block, tile, left, right, result, size, NOTHING.finish(plan.dtype), flops=flops, mixes=mixes)
    if plan.parts > 1:
        shares.add_up(block.parts, out)


def _packed(plan: Plan, tile: TileShape, delta: Tensor) -> Right:
    depth, filters = plan.batch * delta.pixels, delta.channels
    as_weights = Weights(delta.data, steps(1), plan.most(depth), filters, filters, filled_depth=depth)
    return as_weights.pack_shared(plan, plan.split(filters, tile.width), tile.width)


def _shares_of(plan: Plan, a: View, filters: int, width: int) -> Iterator[tuple[Block, range, range]]:
    """Channels, taps and columns. Where channels are too few, parts share out the taps or, of one tap, the panels."""
    taps, panels = len(a.taps), math.ceil(filters / width)
    for block, own in plan.split_both(a.channels, LINE, thresholds.GRADIENT_CHANNELS, taps if taps > 1 else panels):
        first, stop = own.first, own.first + own.count
        if taps > 1:
            yield block, range(first, stop), range(filters)
        else:
            yield block, range(1), range(first * width, min(stop * width, filters))


def _gradient_by_channels(plan: Plan, tile: TileShape, a: View, delta: Tensor, out: Reference) -> None:
    filters, channels = delta.channels, a.tensor.channels
    depth, pixels = plan.batch * len(a.rows), plan.batch * a.tensor.pixels
    most_depth, most_pixels = plan.most(depth), plan.most(pixels)
    right = _packed(plan, tile, delta)

    # Aᵀ is read down its columns, so each part first packs its channels into panels one cache line wide.
    image = Weights(a.tensor.data, steps(1), most_pixels, a.channels, channels, filled_depth=pixels)
    pixel_table = a.row_table(plan.capacity) // channels * LINE
    depth_block = thresholds.TRANSPOSED_DEPTH_BLOCK if len(a.taps) > 1 else most_depth
    for block, taps, columns in _shares_of(plan, a, filters, tile.width):
        strips = plan.scratch(block.capacity * most_pixels)
        image.pack_whole(block, strips, LINE)
        channel_table = grid(steps(block.capacity // LINE, most_pixels * LINE), steps(LINE))
        size = blocked(plan, tile, 1, block.count, len(columns), depth, depth_block)
        panels = right._replace(data=right.data + columns.start * most_depth)
        flops = 2 * most_depth * a.channels * len(columns)
        mixes = mixing.Call(block.capacity, len(columns), most_depth, is_along=False)
        for tap in taps:
            left = Left(strips + int(a.taps[tap]) // channels * LINE, channel_table, pixel_table, fetches=1)
            first_row = block.first + tap * a.channels
            result = Result(out + (first_row * filters + columns.start), steps(block.capacity, filters))
            add_product(block, tile, left, panels, result, size, NOTHING.finish(plan.dtype), flops=flops, mixes=mixes)


def _gradient_by_transposing(plan: Plan, tile: TileShape, a: Tensor, delta: Tensor, out: Reference) -> None:
    """Each part transposes its own channels of A, so that the product can find their zeros."""
    right, filters = _packed(plan, tile, delta), delta.channels
    depth = plan.batch * a.pixels
    most_depth = plan.most(depth)
    stride = odd_lines(most_depth)
    block = plan.split(a.channels, LINE, thresholds.GRADIENT_CHANNELS)
    transposed = plan.scratch(block.capacity * stride)
    stacks = Stack(a.data + block.first, 0, a.channels), Stack(transposed, 0, stride)
    block.call(transpose, *stacks, 1, depth, block.count, moved=2 * most_depth * a.channels)
    left = Left(transposed, steps(block.capacity, stride), steps(most_depth))
    result = Result(out + block.first * filters, steps(block.capacity, filters))
    size = blocked(plan, tile, 1, block.count, filters, depth, most_depth)
    flops = 2 * most_depth * a.channels * filters
    operands = tile, left, right, result, size, NOTHING.finish(plan.dtype)
    add_product(block, *operands, flops=flops, skips=True, mixes=mixing.Call(block.capacity, filters, most_depth))
