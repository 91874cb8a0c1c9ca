"""Max-pooling."""

import math

from fastbp.kernels import pooling
from fastbp.kernels.activations import Elementwise
from fastbp.kernels.im2row import Window
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.cpu import CPU
from fastbp.simd.values import Shape


def row_tile(plan: Plan, channels: int) -> Shape:
    """Several vectors of channels at a time share the work of finding a window's pixels."""
    lanes = CPU.lanes(plan.dtype)
    vectors = math.ceil(channels / lanes)
    return Shape(1, 1 if vectors < 3 else min((4, 3), key=lambda n: math.ceil(vectors / n) * (n + 1)), lanes)


def max_pool(
    plan: Plan,
    x: Tensor,
    window: Window,
    winners: Tensor | None,
    f: Elementwise | None = None,
    out: Reference | None = None,
) -> Tensor:
    """f(the maxima). `winners` gets where in its window each was."""
    y = plan.output((window.y.out, window.x.out, window.channels), out)
    block = plan.rows(window.y.out, math.ceil(x.size / window.y.out))
    pooled = pooling.Pooled(y.at(block.sample), winners and winners.at(block.sample))
    tile = row_tile(plan, x.channels)
    block.call(pooling.max_pool, tile, x.at(block.sample), pooled, window, f, block.first, block.count)
    return y


def max_pool_backward(
    plan: Plan, delta: Tensor, winners: Tensor, window: Window, out: Reference | None = None
) -> Tensor:
    dx = plan.output((window.y.size, window.x.size, window.channels), out)
    block = plan.rows(window.y.size, window.x.size * window.channels)
    pooled, tile = pooling.Pooled(delta.at(block.sample), winners.at(block.sample)), row_tile(plan, dx.channels)
    block.call(pooling.max_pool_backward, tile, pooled, dx.at(block.sample), window, block.first, block.count)
    return dx
