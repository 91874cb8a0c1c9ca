"""A batch of images under tiles, and the walk over its positions."""

from typing import NamedTuple

import numpy as np

from fastbp.kernels.im2row import Axis
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import HOLE, Along
from fastbp.simd.bridge import Index, Pointer


class Image(NamedTuple):
    """image[n, y, x, c] = data[n·step + (y·x.size + x)·stride + c], covered by y.out × x.out tiles."""

    data: Pointer
    y: Axis
    x: Axis
    step: int
    stride: int
    channels: Index


def pixels_under(image: Image, down: np.ndarray, across: np.ndarray, first: Index, count: Index) -> tuple[Along, Index]:
    """For a footprint: the pixels at these distances from the corners of `count` tiles, from tile `first` on."""
    y, x = image.y, image.x

    def offsets(tiles: np.ndarray) -> np.ndarray:
        sample, ty, tx = position_of(tiles[:, None, None], y.out, x.out)
        iy = ty * y.stride - y.before + down[:, None]
        ix = tx * x.stride - x.before + across
        is_inside = (iy >= 0) & (iy < y.size) & (ix >= 0) & (ix < x.size)
        return np.where(is_inside, sample * image.step + (iy * x.size + ix) * image.stride, HOLE)

    return Along(count, offsets, first), image.channels


@kernel
def position_of(number: Index, height: int, width: int) -> tuple[int, int, int]:
    """(sample, y, x) of the position with this number."""
    line = number // width
    return line // height, line % height, number % width


@kernel
def next_position(height: int, width: int, sample: int, y: int, x: int) -> tuple[int, int, int]:
    """As `position_of` the next number, without its divisions."""
    if x + 1 < width:
        return sample, y, x + 1
    return (sample, y + 1, 0) if y + 1 < height else (sample + 1, 0, 0)
