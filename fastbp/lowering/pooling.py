"""Max-pooling."""

import math

from fastbp.kernels import pooling
from fastbp.kernels.activations import Elementwise
from fastbp.kernels.im2row import Window
from fastbp.lowering import thresholds
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Tensor
from fastbp.simd.cpu import CPU
from fastbp.simd.values import TileShape


def row_tile(plan: Plan, channels: int) -> TileShape:
    """Several vectors of channels at a time share the work of finding a window's pixels."""
    lanes = CPU.lanes(plan.dtype)
    vectors = math.ceil(channels / lanes)
    return TileShape(1, 1 if vectors < 3 else min((4, 3), key=lambda n: math.ceil(vectors / n) * (n + 1)), lanes)


def _pool_tile(plan: Plan, window: Window) -> pooling.PoolTile:
    y, x, channels = window
    row = row_tile(plan, channels)
    tile = row.rows, row.vectors, row.lanes
    if y.kernel * x.kernel > thresholds.MOST_UNROLLED_TAPS:
        return pooling.PoolTile(*tile)
    return pooling.PoolTile(*tile, y.kernel, x.kernel, y.is_padded or x.is_padded)


def max_pool(plan: Plan, x: Tensor, window: Window, winners: Tensor | None, f: Elementwise | None) -> Tensor:
    """f(the maxima). `winners` gets where in its window each was."""
    y = plan.tensor((window.y.out, window.x.out, window.channels))
    block = plan.rows(window.y.out, math.ceil(x.size / window.y.out))
    pooled = pooling.Pooled(y.at(block.sample), winners and winners.at(block.sample))
    tile = _pool_tile(plan, window)
    block.call(pooling.max_pool, tile, x.at(block.sample), pooled, window, f, block.first, block.count)
    return y


def max_pool_backward(plan: Plan, delta: Tensor, winners: Tensor, window: Window) -> Tensor:
    dx = plan.tensor((window.y.size, window.x.size, window.channels))
    block = plan.rows(window.y.size, window.x.size * window.channels)
    pooled = pooling.Pooled(delta.at(block.sample), winners.at(block.sample))
    tile = _pool_tile(plan, window)
    block.call(pooling.max_pool_backward, tile, pooled, dx.at(block.sample), window, block.first, block.count)
    return dx
