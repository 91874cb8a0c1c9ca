"""∂F from the winners of the max-pool after a convolution. It pays for few channels and filters, or large kernels."""

import math

import numpy as np

from fastbp.graph.geometry import Convolution
from fastbp.kernels.im2row import Window
from fastbp.kernels.pooled_gradient import Patches, Pool, pooled_gradient
from fastbp.kernels.pooling import Pooled
from fastbp.kernels.transposing import Stack, transpose
from fastbp.lowering import direct, thresholds
from fastbp.lowering.epilogues import staged
from fastbp.lowering.operands import grid, steps
from fastbp.lowering.shares import Shares
from fastbp.runtime.fetching import LINE_BYTES
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.cpu import CPU, GENERIC
from fastbp.simd.values import TileShape


def _tile(plan: Plan, window: Window) -> tuple[TileShape, int]:
    """The tile, and how many of them cover a patch."""
    height, width = window.y.kernel, window.x.kernel * window.channels
    # A short vector seldom lies in two cache lines.
    lanes = min(CPU.lanes(plan.dtype), max(GENERIC.lanes(plan.dtype), 1 << width.bit_length()))
    vectors = math.ceil(width / lanes)
    across = math.ceil(vectors / thresholds.POOLED_VECTORS)
    own_vectors = math.ceil(vectors / across)
    down = math.ceil(height / (thresholds.POOLED_SUMS // own_vectors))
    return TileShape(math.ceil(height / down), own_vectors, lanes), across * down


def pays(plan: Plan, conv: Convolution, pool: Window) -> bool:
    """Costs are in multiply-adds of vectors."""
    _, x, channels = conv.window
    if conv.groups > 1 or x.dilation > 1 or channels >= thresholds.LEAST_CHANNELS or plan.capacity < plan.parts:
        return False
    tile, tiles = _tile(plan, conv.window)
    vector_cost = 1 + tile.lanes * plan.dtype.itemsize / LINE_BYTES  # it takes two loads if it lies in two lines
    if math.prod(conv.input_shape) * plan.dtype.itemsize > thresholds.NEAR_IMAGE_BYTES:
        vector_cost *= thresholds.FAR_IMAGE_COST
    tile_cost = vector_cost * tile.rows * tile.vectors + thresholds.WINNER_COST
    winners_cost = pool.y.out * pool.x.out * conv.filters * tiles * tile_cost
    direct_cost = conv.positions * conv.taps * channels * math.ceil(conv.filters / CPU.lanes(plan.dtype))
    return winners_cost < thresholds.WORTH_CHANGING * direct_cost


def _starts(conv: Convolution, image: Tensor, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """Of the patches at these positions of the convolution's output."""
    y, x, channels = conv.window
    return grid(down * y.stride * image.shape[1], across * x.stride) * channels


def weight_gradient(
    plan: Plan, conv: Convolution, pool: Window, x: Tensor, delta: Tensor, winners: Tensor, out: Reference
) -> None:
    plan.label = plan.label._replace(direction="weight gradient", algorithm="winners")
    y_axis, x_axis, channels = conv.window
    image = staged(plan, direct.with_padding(plan, x, conv.window))
    tile, _ = _tile(plan, conv.window)
    block = plan.rows(1, image.size + 2 * delta.size)
    starts = _starts(conv, image, steps(y_axis.out), steps(x_axis.out))
    line = y_axis.dilation * image.shape[1] * channels
    patches = Patches(block.of(image), image.size, starts, len(starts), line, y_axis.kernel, x_axis.kernel * channels)
    corners = _starts(conv, image, *(steps(axis.out, axis.stride) - axis.before for axis in pool[:2]))
    shifts = _starts(conv, image, *(steps(axis.kernel, axis.dilation) for axis in pool[:2]))
    windows = Pool(corners, shifts, len(corners), conv.filters)
    depth = conv.taps * channels
    shares = Shares(plan, conv.filters * depth)
    arguments = tile, patches, Pooled(block.of(delta), block.of(winners)), windows, shares.own
    block.call(pooled_gradient, *arguments, block.count, block.resumed, flops=2 * plan.capacity * delta.size * depth)
    total = plan.buffer(shares.size)
    shares.add_up(block.parts, total)
    plan.split(1).call(transpose, Stack(total, 0, depth), Stack(out, 0, conv.filters), 1, conv.filters, depth)
