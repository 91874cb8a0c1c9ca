"""Adds the calls that sum doubtful pixels of a convolution again."""

import numpy as np

from fastbp.graph.geometry import Convolution
from fastbp.kernels import mending
from fastbp.kernels.im2row import Axis
from fastbp.kernels.images import Image
from fastbp.kernels.matmul import Finish
from fastbp.kernels.mending import Reach
from fastbp.lowering import direct
from fastbp.lowering.epilogues import Epilogue
from fastbp.lowering.operands import Weights, steps
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.bridge import Index


def image_of(tensor: Tensor, cover: tuple[Axis, ...], sample: Index, first: Index = 0, channels: Index = None) -> Image:
    """A tensor under tiles; or some of its channels."""
    data = tensor.at(sample) + first
    return Image(data, cover[0], cover[1], tensor.size, tensor.channels, channels or tensor.channels)


def doubt_list(plan: Plan, most: int) -> Reference:
    return plan.scratch(1 + most, np.int64)


def windows_of(x: Tensor, sample: Index, reaches: list[Reach]) -> mending.Windows:
    return mending.Windows(x.at(sample), reaches[0], reaches[1], x.channels, np.zeros(x.channels, x.data.dtype))


def mend_pixels(
    block: Block,
    doubts: Reference,
    windows: mending.Windows,
    weights: Weights,
    column: Index,
    y: Image,
    finish: Finish,
    first: Index,
    count: Index,
) -> None:
    """`y` holds the convolution's channels from `column` on. The doubts lie in `count` tiles from `first` on."""
    if weights.transposed:
        filters = mending.Filters(weights.data + column * weights.stride, weights.taps, 1, weights.stride)
    else:
        filters = mending.Filters(weights.data + column, weights.taps, weights.stride, None)
    room = block.plan.scratch(len(weights.taps) * mending.TOGETHER, np.int64)
    block.call(mending.mend_pixels, doubts, windows, filters, y, finish, room, moved=1, first=first, count=count)


def confine_nans(plan: Plan, conv: Convolution, x: Tensor, w: Reference, y: Tensor, epilogue: Epilogue) -> None:
    """For y = epilogue(φ(x)·F), found with zeros added to the filters.

    Those zeros turn a NaN or an infinity just outside a window into a NaN, so each NaN is summed again without them.
    """
    reaches = [Reach(axis, 0, axis.kernel) for axis in (conv.window.y, conv.window.x)]
    block = plan.pixels(y)
    doubts = doubt_list(plan, block.capacity)
    block.call(mending.find_nans, block.of(y), doubts, block.first, block.count, y.channels)
    weights = direct.filters(conv, w, steps(conv.taps), transposed=False)
    image = image_of(y, tuple(Axis(size, size) for size in y.shape[:2]), block.sample)
    finish = epilogue.finish(plan.dtype, block.sample)
    mend_pixels(
        block, doubts, windows_of(x, block.sample, reaches), weights, 0, image, finish, block.first, block.count
    )
