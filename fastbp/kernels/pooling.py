"""Max-pooling."""

import math
from typing import NamedTuple

from fastbp.kernels.activations import Elementwise, apply
from fastbp.kernels.copying import fill_zeros
from fastbp.kernels.im2row import Window, readers
from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import where
from fastbp.simd.memory import load_like, repeated, splat, store, zeros
from fastbp.simd.system import do_not_unroll
from fastbp.simd.values import Shape


class Pooled(NamedTuple):
    """Two arrays of the output's shape. A winner is the kernel offset ky·kw + kx of a window's largest value."""

    values: Pointer
    winners: Pointer  # or None, if no backward pass will come


@formula
def store_winners(out: Pooled, at: Index, winners: Vector, count: Index) -> None:
    if out.winners is not None:
        store(out.winners + at, winners, count)


@kernel
def max_pool(
    shape: Shape, images: Pointer, out: Pooled, window: Window, f: Elementwise | None, first: int, count: int
) -> None:
    """out[n, oy, ox, c] = f(the largest value in its window), for `count` lines (n, oy) from line `first` on.

    The first of equals wins, or a NaN. Channels go in row tiles of `shape`. A tile may run on into the line's next
    pixel, which is faster than a partial one: what it writes there is overwritten in its turn.
    """
    y, x, channels = window
    sample, oy = first // y.out, first % y.out
    for line in range(first, first + count):
        for ox in range(x.out):
            for c in range(0, channels, shape.width):
                best, winner = zeros(shape, images) - math.inf, zeros(shape, images) - 1
                offset = splat(y.kernel * x.kernel, images)
                for ky in range(y.kernel - 1, -1, -1):  # backwards, so that the first of equals has the last word
                    iy = oy * y.stride + ky * y.dilation - y.before
                    source = images + ((sample * y.size + iy) * x.size * channels + c)
                    for kx in range(x.kernel - 1, -1, -1):
                        ix = ox * x.stride + kx * x.dilation - x.before
                        offset -= 1
                        do_not_unroll()
                        if 0 <= iy < y.size and 0 <= ix < x.size:
                            value = load_like(best, source + ix * channels, (x.size - ix) * channels - c)
                            wins = (value >= best) | (value != value)
                            best, winner = where(wins, value, best), where(wins, repeated(offset, shape), winner)
                at, room = (line * x.out + ox) * channels + c, (x.out - ox) * channels - c
                store(out.values + at, apply(f, best), room)
                store_winners(out, at, winner, room)
        sample, oy = (sample, oy + 1) if oy + 1 < y.out else (sample + 1, 0)


@kernel
def max_pool_backward(shape: Shape, delta: Pooled, images: Pointer, window: Window, first: int, count: int) -> None:
    """images[n, y, x, c] = Σ δ of the windows that it won, for `count` lines (n, y) from line `first` on."""
    y, x, channels = window
    tiled = x.stride == x.kernel and x.dilation == 1 and x.out * x.stride - x.before >= x.size
    sample, iy = first // y.size, first % y.size
    for line in range(first, first + count):
        target = images + line * x.size * channels
        terms, oy, ky, oy_step, ky_step = readers(y, iy)
        adding = terms != 1 or not tiled  # otherwise each pixel is written exactly once
        if adding:
            fill_zeros(target, x.size * channels)
        for term in range(terms):
            at = (sample * y.out + oy + term * oy_step) * x.out * channels
            for ox in range(x.out):
                offset = zeros(shape, images) + (ky + term * ky_step) * x.kernel
                for kx in range(x.kernel):
                    ix = ox * x.stride + kx * x.dilation - x.before
                    for c in range(0, channels if 0 <= ix < x.size else 0, shape.width):
                        # As in `max_pool`, a tile may run on into a pixel that is still to be written.
                        room = (1 if adding else min(x.size - ix, x.out - ox)) * channels - c
                        won = load_like(offset, delta.winners + (at + c), room) == offset
                        value = where(won, load_like(offset, delta.values + (at + c), room), 0)
                        if adding:
                            value += load_like(offset, target + (ix * channels + c), room)
                        store(target + (ix * channels + c), value, room)
                        do_not_unroll()
                    offset += 1
                at += channels
        sample, iy = (sample, iy + 1) if iy + 1 < y.size else (sample + 1, 0)
