"""The weighted resampling behind average pooling, resizing and padding from within."""

from typing import NamedTuple

import numpy as np

from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import HOLE, Accesses, Along, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.memory import load_like, offset_of, store, zeros
from fastbp.simd.system import do_not_unroll
from fastbp.simd.values import TileShape


class Mixing(NamedTuple):
    """An (out, size) matrix: M[o, inputs[i]] = scales[o]·weights[shifts[o] + i], for i from starts[o] to stops[o].

    Rows may share their weights, so a wide average takes no more room than a narrow one.
    """

    size: int
    out: int
    starts: Pointer
    stops: Pointer
    shifts: Pointer
    weights: Pointer
    scales: Pointer
    inputs: Pointer = 1  # a stride stands for a table, where the matrix is banded


@kernel
def resample(
    shape: TileShape, images: Pointer, out: Pointer, y: Mixing, x: Mixing, channels: int, first: int, count: int
) -> None:
    """out[n, oy, ox, c] = Σ Y[oy, iy]·X[ox, ix]·images[n, iy, ix, c], for `count` lines (n, oy) from `first` on.

    A tile may run on into the next pixel, which is faster than a partial one: that pixel is overwritten in its turn.
    """
    line_size, out_size = x.size * channels, x.out * channels
    for line in range(first, first + count):
        sample, oy = line // y.out, line % y.out
        top, bottom, y_weights, y_scale = y.starts[oy], y.stops[oy], y.weights + y.shifts[oy], y.scales[oy]
        image, target = images + sample * y.size * line_size, out + line * out_size
        for ox in range(x.out):
            left, right, x_weights = x.starts[ox], x.stops[ox], x.weights + x.shifts[ox]
            scale = y_scale * x.scales[ox]
            for c in range(0, channels, shape.width):
                total = zeros(shape, out)
                for iy in range(top, bottom):
                    source, y_weight = image + offset_of(y.inputs, iy) * line_size, y_weights[iy]
                    for ix in range(left, right):
                        at = offset_of(x.inputs, ix) * channels + c
                        total += load_like(total, source + at, line_size - at) * (y_weight * x_weights[ix])
                        do_not_unroll()
                    do_not_unroll()
                at = ox * channels + c
                store(target + at, total * scale, out_size - at)


@footprint(resample)
def _(
    shape: TileShape, images: Pointer, out: Pointer, y: Mixing, x: Mixing, channels: int, first: Index, count: Index
) -> Accesses:
    def bands(lines: np.ndarray) -> np.ndarray:
        sample, oy = np.divmod(lines[:, None], y.out)
        iy = y.starts[oy] + np.arange(max(y.stops - y.starts))
        inputs = np.take(y.inputs, iy, mode="clip") if np.ndim(y.inputs) else iy
        return np.where(iy < y.stops[oy], (sample * y.size + inputs) * x.size * channels, HOLE)

    yield reads(images, Along(count, bands, first), x.size * channels)
    yield writes(out, Along(count, x.out * channels, first), x.out * channels)
