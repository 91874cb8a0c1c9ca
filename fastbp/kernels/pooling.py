"""Max-pooling."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fastbp.kernels.activations import Elementwise, apply
from fastbp.kernels.copying import fill_zeros
from fastbp.kernels.im2row import Window, lines_over, lines_under, readers
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import where
from fastbp.simd.memory import cast, load_like, repeated, splat, store, zeros
from fastbp.simd.system import do_not_unroll
from fastbp.simd.values import TileShape


@dataclass(frozen=True)
class PoolTile(TileShape):
    """A row tile of channels. A kernel is compiled for the sizes of a small window, and reads others, given as 0."""

    window_height: int = 0
    window_width: int = 0
    is_padded: bool = True


@kernel
def is_inside(shape: PoolTile, position: int, size: int) -> bool:
    return not shape.is_padded or 0 <= position < size


class Pooled(NamedTuple):
    """Two arrays of the output's shape. A winner is the kernel offset ky·kw + kx of a window's largest value."""

    values: Pointer
    winners: Pointer  # integers; or None, if no backward pass will come


@formula
def store_winners(out: Pooled, at: Index, winners: Vector, count: Index) -> None:
    if out.winners is not None:
        store(out.winners + at, winners, count)


@kernel
def max_pool(
    shape: PoolTile, images: Pointer, out: Pooled, window: Window, f: Elementwise | None, first: int, count: int
) -> None:
    """out[n, oy, ox, c] = f(the largest value in its window), for `count` lines (n, oy) from line `first` on.

    The first of equals wins, or the last NaN. Channels go in row tiles of `shape`. A tile may run on into the next
    pixel, which is faster than a partial one: what it writes there is overwritten in its turn.
    """
    y, x, channels = window
    height, width = shape.window_height or y.kernel, shape.window_width or x.kernel
    sample, oy = first // y.out, first % y.out
    for line in range(first, first + count):
        for ox in range(x.out):
            for c in range(0, channels, shape.width):
                best, winner = zeros(shape, images) - math.inf, zeros(shape, images) - 1
                offset = splat(height * width, images)
                for ky in range(height - 1, -1, -1):  # backwards, so that the first of equals has the last word
                    iy = oy * y.stride + ky * y.dilation - y.before
                    source = images + ((sample * y.size + iy) * x.size * channels + c)
                    for kx in range(width - 1, -1, -1):
                        ix = ox * x.stride + kx * x.dilation - x.before
                        offset -= 1
                        if not shape.window_width:
                            do_not_unroll()
                        if is_inside(shape, iy, y.size) and is_inside(shape, ix, x.size):
                            value = load_like(best, source + ix * channels, (x.size - ix) * channels - c)
                            wins = ((value >= best) | (value != value)) & (best == best)
                            best, winner = where(wins, value, best), where(wins, repeated(offset, shape), winner)
                at, room = (line * x.out + ox) * channels + c, (x.out - ox) * channels - c
                store(out.values + at, apply(f, best), room)
                store_winners(out, at, winner, room)
        sample, oy = (sample, oy + 1) if oy + 1 < y.out else (sample + 1, 0)


@footprint(max_pool)
def _(
    shape: PoolTile, images: Pointer, out: Pooled, window: Window, f: Elementwise | None, first: Index, count: Index
) -> Accesses:
    y, x, channels = window
    yield reads(images, *lines_under(y, first, count, x.size * channels))
    yield from (writes(each, Along(count, x.out * channels, first), x.out * channels) for each in out)


@kernel
def max_pool_backward(shape: PoolTile, delta: Pooled, images: Pointer, window: Window, first: int, count: int) -> None:
    """images[n, y, x, c] = Σ δ of the windows that it won, for `count` lines (n, y) from line `first` on."""
    y, x, channels = window
    tiled = x.stride == x.kernel and x.dilation == 1 and x.out * x.stride - x.before >= x.size
    height, width = shape.window_height or y.kernel, shape.window_width or x.kernel
    sample, iy = first // y.size, first % y.size
    for line in range(first, first + count):
        target = images + line * x.size * channels
        if shape.window_height and y.stride == height and y.dilation == 1:  # one reader at most, without a division
            oy, ky = divmod(iy + y.before, height)
            terms, oy_step, ky_step = int(oy < y.out), 0, 0
        else:
            terms, oy, ky, oy_step, ky_step = readers(y, iy)
        adding = terms != 1 or not tiled  # otherwise each pixel is written exactly once
        if adding:
            fill_zeros(target, x.size * channels)
        for term in range(terms):
            at = (sample * y.out + oy + term * oy_step) * x.out * channels
            first_offset = zeros(shape, images) + (ky + term * ky_step) * width
            for ox in range(x.out):
                for c in range(0, channels, shape.width):
                    # As in `max_pool`, a tile may run on into a pixel that is still to be written.
                    runs_on = not adding and channels <= shape.width <= (x.out - ox - 1) * channels
                    room = shape.width if runs_on else channels - c
                    winners = cast(load_like(first_offset, delta.winners + (at + c), room), images)
                    values = load_like(first_offset, delta.values + (at + c), room)
                    offset = first_offset
                    for kx in range(width):
                        ix = ox * x.stride + kx * x.dilation - x.before
                        if not shape.window_width:
                            do_not_unroll()
                        if is_inside(shape, ix, x.size):
                            value = where(winners == offset, values, 0)
                            if adding:
                                value += load_like(offset, target + (ix * channels + c), room)
                            store(target + (ix * channels + c), value, min(room, (x.size - ix) * channels - c))
                        offset += 1
                    do_not_unroll()
                at += channels
        sample, iy = (sample, iy + 1) if iy + 1 < y.size else (sample + 1, 0)


@footprint(max_pool_backward)
def _(shape: PoolTile, delta: Pooled, images: Pointer, window: Window, first: Index, count: Index) -> Accesses:
    y, x, channels = window
    yield from (reads(each, *lines_over(y, first, count, x.out * channels)) for each in delta)
    yield writes(images, Along(count, x.size * channels, first), x.size * channels)
