"""Sums doubtful results of a convolution again, each from its own terms alone.

A list of *doubts* starts with its length. Each entry names one pixel (i, j) of one tile of an image.
"""

import itertools
from typing import NamedTuple

import numpy as np

from fastbp.kernels.copying import fill_zeros
from fastbp.kernels.im2row import Axis, Window
from fastbp.kernels.images import Image, next_position, pixels_under, position_of
from fastbp.kernels.matmul import Finish, add_outer, finished, plus_tile
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, updates, writes
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import any_lane, multiply_add
from fastbp.simd.memory import (
    address_of,
    lanes,
    load,
    load_spaced,
    local,
    look_up,
    one_vector,
    pointer_at,
    splat,
    store,
    store_tile,
    strided,
    zeros,
)
from fastbp.simd.system import do_not_unroll
from fastbp.simd.values import Tile, TileShape

TILE_SIDE = 8  # the most pixels along one axis of a tile
TOGETHER = 8  # doubts that share each load of the other factor
POSITIONS = 128  # of δ, which stay in cache while all doubts go over them


class Pixel(NamedTuple):
    """Pixel (i, j) of a tile, and where it lies in its image."""

    tile: int
    i: int
    j: int
    offset: int


@kernel
def add_doubt(doubts: Pointer, tile: int, i: int, j: int) -> None:
    doubts[0] += 1
    doubts[doubts[0]] = (tile * TILE_SIDE + i) * TILE_SIDE + j


@kernel
def doubted(image: Image, doubt: int) -> Pixel:
    tile, i, j = doubt // TILE_SIDE**2, doubt // TILE_SIDE % TILE_SIDE, doubt % TILE_SIDE
    sample, ty, tx = position_of(tile, image.y.out, image.x.out)
    pixel = (ty * image.y.stride + i) * image.x.size + tx * image.x.stride + j
    return Pixel(tile, i, j, sample * image.step + pixel * image.stride)


@kernel
def find_nans(pixels: Pointer, doubts: Pointer, first: int, count: int, channels: int) -> None:
    """Doubts those of `count` pixels that hold a NaN. Each is a tile of its own, and they count from `first`."""
    doubts[0] = 0
    size = count * channels
    found = splat(0, pixels) != 0
    for i in range(0, size, lanes(pixels)):
        values = load(pixels + i, size - i)
        found = found | (values != values)
    for pixel in range(count if any_lane(found) else 0):
        for i in range(pixel * channels, (pixel + 1) * channels):
            if pixels[i] != pixels[i]:
                add_doubt(doubts, first + pixel, 0, 0)
                break


@footprint(find_nans)
def _(pixels: Pointer, doubts: Pointer, first: Index, count: Index, channels: int) -> Accesses:
    yield reads(pixels, count * channels)
    yield writes(doubts, 1)


class Reach(NamedTuple):
    """Along one axis, tap k of pixel i of tile t reads where output t reads at offset k, plus i.

    It reads zero in the padding, and unless low ≤ i + k < high.
    """

    axis: Axis
    low: int
    high: int


class Windows(NamedTuple):
    """The contiguous images that a convolution reads."""

    data: Pointer
    y: Reach
    x: Reach
    channels: int
    padding: Pointer  # one pixel of zeros


class Filters(NamedTuple):
    """F[tap, k, j] = data[taps[tap] + k·depth_stride + j·column_stride]. A stride of None is 1."""

    data: Pointer
    taps: Pointer
    depth_stride: int
    column_stride: int | None


@kernel
def reached(reach: Reach, tile: int, i: int, k: int) -> int:
    """The position that a tap reads, or −1."""
    position = tile * reach.axis.stride + i + k * reach.axis.dilation - reach.axis.before
    return position if 0 <= position < reach.axis.size and reach.low <= i + k < reach.high else -1


@kernel
def locate(windows: Windows, pixel: Pixel, addresses: Pointer) -> bool:
    """addresses[tap·TOGETHER] = where that tap of the pixel's window lies. Tells whether it holds only zeros."""
    y, x, channels = windows.y.axis, windows.x.axis, windows.channels
    sample, ty, tx = position_of(pixel.tile, y.out, x.out)
    is_blank = True
    for ky in range(y.kernel):
        iy = reached(windows.y, ty, pixel.i, ky)
        for kx in range(x.kernel):
            ix = reached(windows.x, tx, pixel.j, kx)
            source = windows.padding
            if iy >= 0 and ix >= 0:
                source = windows.data + ((sample * y.size + iy) * x.size + ix) * channels
                for c in range(0, channels if is_blank else 0, lanes(source)):
                    is_blank &= not any_lane(load(source + c, channels - c) != 0)
                    do_not_unroll()
            addresses[(ky * x.kernel + kx) * TOGETHER] = address_of(source)
    return is_blank


@formula
def together(like: Pointer) -> TileShape:
    return TileShape(TOGETHER, 1, lanes(like))


@formula
def pointers_at(addresses: Pointer, like: Pointer) -> tuple[Pointer, ...]:
    return tuple(pointer_at(addresses[row], like) for row in range(TOGETHER))


@formula
def add_terms(sums: Vector, sources: tuple[Pointer, ...], k: Index, weights: Vector) -> Vector:
    """sums[i, j] + sources[i][k]·weights[j]"""
    return Tile.stack(
        [multiply_add(source[k], weights, row) for source, row in zip(sources, sums.split(), strict=True)]
    )


@kernel
def mend_pixels(
    doubts: Pointer, windows: Windows, filters: Filters, image: Image, finish: Finish, room: Pointer
) -> None:
    """image[pixel, j] = finish(Σ window[tap, k]·F[tap, k, j]) for each doubt. `room` is for taps × TOGETHER words."""
    shape, taps = together(image.data), windows.y.axis.kernel * windows.x.axis.kernel
    offsets = local(TOGETHER, doubts)
    for index in range(taps * TOGETHER if doubts[0] else 0):
        room[index] = address_of(windows.padding)
    waiting = 0
    for index in range(1, doubts[0] + 1):
        pixel = doubted(image, doubts[index])
        if locate(windows, pixel, room + waiting):
            for c in range(0, image.channels, shape.width):
                at, count = pixel.offset + c, image.channels - c
                nothing = zeros(one_vector(image.data), image.data)
                store(image.data + at, finished(nothing, finish, c, at, (0,), count), count)
        else:
            offsets[waiting] = pixel.offset
            waiting += 1
        if waiting == TOGETHER or (waiting and index == doubts[0]):
            rows = look_up(shape, offsets, 0, waiting)
            for c in range(0, image.channels, shape.width):
                count = image.channels - c
                total = zeros(shape, image.data)
                for tap in range(taps):
                    sources = pointers_at(room + tap * TOGETHER, image.data)
                    sums = zeros(shape, image.data)
                    for k in range(windows.channels):
                        row = filters.data + (filters.taps[tap] + k * filters.depth_stride)
                        sums = add_terms(sums, sources, k, load_spaced(row, filters.column_stride, c, count))
                        do_not_unroll()
                    total += sums
                store_tile(image.data + c, rows, finished(total, finish, c, c, rows, count), count)
            waiting = 0


def _distances(reach: Reach, pixels: int) -> np.ndarray:
    """From a tile's corner to all that its pixels read."""
    pairs = itertools.product(range(pixels), range(reach.axis.kernel))
    return np.array([*{i + k * reach.axis.dilation for i, k in pairs if reach.low <= i + k < reach.high}])


@footprint(mend_pixels)
def _(
    doubts: Pointer,
    windows: Windows,
    filters: Filters,
    image: Image,
    finish: Finish,
    room: Pointer,
    first: Index,
    count: Index,
) -> Accesses:
    """The doubts lie in `count` tiles from tile `first` on."""
    y, x, channels = windows.y.axis, windows.x.axis, windows.channels
    source = Image(windows.data, y, x, y.size * x.size * channels, channels, channels)
    down, across = _distances(windows.y, image.y.stride), _distances(windows.x, image.x.stride)
    yield reads(doubts, 1)
    yield reads(windows.data, *pixels_under(source, down, across, first, count))
    taps, depth = Along(len(filters.taps), filters.taps), Along(channels, filters.depth_stride)
    yield reads(filters.data, taps, depth, Along(image.channels, filters.column_stride or 1))
    pixels = pixels_under(image, np.arange(image.y.stride), np.arange(image.x.stride), first, count)
    yield reads(finish.bias, image.channels)
    yield reads(finish.saved, *pixels)
    yield updates(image.data, *pixels)


@kernel
def mend_gradient(doubts: Pointer, images: Pointer, window: Window, delta: Pointer, batch: int, out: Image) -> None:
    """∂F[ky, kx, c, :] = Σ images[n, oy + ky − before, ox + kx − before, c]·δ[n, oy, ox, :] for each doubt.

    In `out`, channel c is a sample of one tile, whose pixels are the taps.
    """
    y, x, channels = window
    shape, positions = together(delta), batch * y.out * x.out
    offsets = local(TOGETHER, doubts)
    columns = local(TOGETHER * POSITIONS, delta)  # of φ(x)
    for index in range(1, doubts[0] + 1):
        fill_zeros(out.data + doubted(out, doubts[index]).offset, out.channels)
    for top in range(0, positions if doubts[0] else 0, POSITIONS):
        depth = min(POSITIONS, positions - top)
        for first in range(1, doubts[0] + 1, TOGETHER):
            count = min(TOGETHER, doubts[0] + 1 - first)
            fill_zeros(columns, TOGETHER * POSITIONS)
            for row in range(count):
                tap = doubted(out, doubts[first + row])
                offsets[row] = tap.offset
                sample, oy, ox = position_of(top, y.out, x.out)
                for k in range(depth):
                    iy, ix = oy + tap.i - y.before, ox + tap.j - x.before
                    if 0 <= iy < y.size and 0 <= ix < x.size:
                        pixel = (sample * y.size + iy) * x.size + ix
                        columns[row * POSITIONS + k] = images[pixel * channels + tap.tile]
                    sample, oy, ox = next_position(y.out, x.out, sample, oy, ox)
            rows = look_up(shape, offsets, 0, count)
            for j in range(0, out.channels, shape.width):
                sums, rest = zeros(shape, delta), out.channels - j
                for k in range(depth):
                    delta_row = load(delta + ((top + k) * out.channels + j), rest)
                    sums = add_outer(shape, sums, columns + k, strided(shape, POSITIONS), delta_row)
                    do_not_unroll()
                store_tile(out.data + j, rows, plus_tile(sums, out.data + j, rows, rest), rest)


@footprint(mend_gradient)
def _(
    doubts: Pointer, images: Pointer, window: Window, delta: Pointer, batch: Index, out: Image, count: Index
) -> Accesses:
    """The doubts lie in the first `count` channels."""
    y, x, channels = window
    yield reads(doubts, 1)
    yield reads(images, Along(batch * y.size * x.size, channels), count)
    yield reads(delta, batch * y.out * x.out * out.channels)
    yield updates(out.data, *pixels_under(out, np.arange(out.y.size), np.arange(out.x.size), 0, count))
