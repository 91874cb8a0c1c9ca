"""The two kernels of Winograd convolution: small tiles of an image go to a spectrum and back, by Y·tile·Xᵀ.

In the spectrum a convolution is one matrix product for each frequency. The same kernels transform images,
gradients and filters; only the matrices Y and X differ, and they are compiled in.

A tile's pixels share their rounding, so on the way back each is audited, and `mending.py` sums the doubtful ones again.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from fastbp.kernels.copying import fill_zeros
from fastbp.kernels.images import Image, next_position, pixels_under, position_of
from fastbp.kernels.matmul import Finish, finished
from fastbp.kernels.mending import add_doubt
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import any_lane, at_most, lane_max, lane_sum, larger_magnitude, where
from fastbp.simd.memory import (
    inside_or,
    lanes,
    load,
    load_tile,
    local,
    magnitude_mask,
    magnitudes,
    one_line,
    prefetch,
    splat,
    store,
    store_tile,
    strided,
    zeros,
)
from fastbp.simd.values import Static, Tile, TileShape

CHANCE = 64  # the most by which a bulk is taken to have cancelled


@dataclass(frozen=True)
class Transform(Static):
    """A constant matrix, (outputs, inputs)."""

    matrix: tuple[tuple[float, ...], ...]

    @property
    def outputs(self) -> int:
        return len(self.matrix)

    @property
    def inputs(self) -> int:
        return len(self.matrix[0])

    def leverages(self) -> np.ndarray:
        """For each input, the most that it counts in any output."""
        return abs(np.array(self.matrix)).max(axis=0)

    def transposed(self) -> Transform:
        return Transform(tuple(zip(*self.matrix, strict=True)))


class Spectrum(NamedTuple):
    """spectrum[frequency, tile, c] = data[frequency·plane + tile·stride + c]. Rows are padded to whole vectors."""

    data: Pointer
    plane: int
    stride: int


@formula
def inputs_of(transform: Transform, like: Pointer) -> TileShape:
    return TileShape(transform.inputs, 1, lanes(like))


@formula
def outputs_of(transform: Transform, like: Pointer) -> TileShape:
    return TileShape(transform.outputs, 1, lanes(like))


@formula
def transformed(transform: Transform, tile: Vector) -> Vector:
    """matrix·tile. The matrices come from points ±p, so pairs of columns, or of rows, share their work."""
    matrix, rows = np.array(transform.matrix), tile.split()
    for j in range(1, transform.inputs - 1, 2):
        first, second = matrix[:, j].copy(), matrix[:, j + 1].copy()
        if np.allclose(abs(first), abs(second)):
            rows[j : j + 2] = rows[j] + rows[j + 1], rows[j] - rows[j + 1]
            matrix[:, j], matrix[:, j + 1] = (first + second) / 2, (first - second) / 2

    def weighted_sum(terms: list[tuple[float, Vector]]) -> Vector:
        (weight, first), *others = sorted(terms, key=lambda term: term[0] != 1)
        return sum((row * factor for factor, row in others), first * weight)

    @cache
    def shared_sum(terms: tuple[tuple[float, int], ...]) -> Vector:
        return weighted_sum([(weight, rows[j]) for weight, j in terms])

    results = []
    for weights in matrix.tolist():
        halves = [[(w, j) for j, w in enumerate(weights) if abs(w) > 1e-12 and j % 2 == odd] for odd in (0, 1)]
        # Scaled to end in 1, the even and the odd terms are the same for +p and −p.
        scaled = [(half[-1][0], tuple((w / half[-1][0], j) for w, j in half)) for half in halves if half]
        results.append(weighted_sum([(scale, shared_sum(terms)) for scale, terms in scaled]))
    return Tile.stack(results)


@formula
def lines_or_padding(
    shape: TileShape, image: Image, sample: Index, top: Index, padding: Pointer
) -> tuple[Pointer, ...]:
    size = image.x.size * image.stride
    first = image.data + (sample * image.step + top * size)
    return tuple(inside_or(top + i, image.y.size, first + size * i, padding) for i in range(shape.rows))


@formula
def fetch_rows(base: Pointer, offsets: tuple[Index, ...]) -> None:
    for offset in offsets:
        prefetch(base + offset)


@formula
def fetch_saved(finish: Finish, start: Index, offsets: tuple[Index, ...]) -> None:
    if finish.saved is not None:
        fetch_rows(finish.saved + start, offsets)


@kernel
def starts_line(c: int, like: Pointer) -> bool:
    return c % one_line(like).width == 0


@kernel
def to_spectrum(
    y: Transform, x: Transform, image: Image, padding: Pointer, out: Spectrum, first: int, count: int
) -> None:
    """out[:, t] = Y·tile·Xᵀ for `count` tiles from tile `first` on. `padding` is one image line of zeros."""
    step, column_shape, row_shape = lanes(padding), outputs_of(y, padding), inputs_of(x, padding)
    half = local(y.outputs * x.inputs * step, padding)  # Y·tile
    ahead = image.x.stride * image.stride  # to the next tile
    sample, ty, tx = position_of(first, image.y.out, image.x.out)
    for t in range(count):
        lines = lines_or_padding(inputs_of(y, padding), image, sample, ty * image.y.stride - image.y.before, padding)
        left = tx * image.x.stride - image.x.before
        for c in range(0, image.channels, step):
            for j in range(x.inputs):
                column = zeros(column_shape, half)
                if 0 <= left + j < image.x.size:
                    start = (left + j) * image.stride + c
                    if starts_line(c, half):
                        fetch_rows(start + ahead, lines)
                    column = transformed(y, load_tile(inputs_of(y, half), start, lines, image.channels - c))
                store_tile(half + j * step, strided(column_shape, x.inputs * step), column)
            target = out.data + (t * out.stride + c)
            for i in range(y.outputs):
                row = transformed(x, load_tile(row_shape, half + i * x.inputs * step, strided(row_shape, step)))
                store_tile(target, strided(outputs_of(x, half), out.plane), row)
                target += x.outputs * out.plane
        sample, ty, tx = next_position(image.y.out, image.x.out, sample, ty, tx)


@footprint(to_spectrum)
def _(
    y: Transform, x: Transform, image: Image, padding: Pointer, out: Spectrum, first: Index, count: Index
) -> Accesses:
    yield reads(image.data, *pixels_under(image, np.arange(y.inputs), np.arange(x.inputs), first, count))
    vectors = Along(image.channels, lanes(padding), grain=lanes(padding)), lanes(padding)
    yield writes(out.data, Along(y.outputs * x.outputs, out.plane), Along(count, out.stride), *vectors)


class Audit(NamedTuple):
    """How to judge a tile. A channel's rounding is relative to its *bulk*: Σ leverage·|spectrum|."""

    doubts: Pointer  # gets the pixels that may be mostly the rounding of their neighbours, as `mending.py` takes them
    faint: float  # those are the ones of which no channel exceeds this share of the mean bulk
    noise: float | None  # a result under this share of its bulk cannot be told from zero, and becomes that


@formula
def leveraged_sum(transform: Transform, tile: Vector) -> Vector:
    """Σ leverage·row"""
    terms = [row * leverage for leverage, row in zip(transform.leverages().tolist(), tile.split(), strict=True)]
    return sum(terms[1:], terms[0])


@formula
def leverages_of(transform: Transform, like: Pointer) -> Pointer:
    table = local(transform.inputs, like)
    for index, leverage in enumerate(transform.leverages().tolist()):
        table[index] = leverage
    return table


@formula
def noise_floor(audit: Audit, bulk: Vector) -> Vector:
    """A bulk far below its neighbours' may have cancelled by chance, while the rounding of its terms has not."""
    if audit.noise is None:
        return None
    return at_most(bulk * CHANCE, lane_max(bulk)) * audit.noise


@formula
def without_noise(row: Vector, sizes: Vector, floor: Vector) -> Vector:
    return row if floor is None else where(sizes < floor, 0, row)


@formula
def is_near_overflow(bulk: Vector) -> Index:
    """Or NaN."""
    return any_lane((bulk > float(np.finfo(bulk.dtype).max) / 2**12) | (bulk != bulk))


@kernel
def from_spectrum(
    y: Transform, x: Transform, source: Spectrum, image: Image, finish: Finish, audit: Audit, first: int, count: int
) -> None:
    """tile = finish(Y·source[:, t]·Xᵀ) for `count` tiles from tile `first` on, as far as they lie in the image."""
    step, column_shape, row_shape = lanes(image.data), inputs_of(y, image.data), inputs_of(x, image.data)
    pixel_shape = outputs_of(x, image.data)
    half = local(y.outputs * x.inputs * step, image.data)  # Y·source
    peaks = local(y.outputs * x.outputs * step, image.data)  # of each pixel's channels, lane by lane
    fill_zeros(peaks, y.outputs * x.outputs * step)
    leverages = leverages_of(x, half)
    ahead = image.x.stride * image.stride  # to the next tile
    faint = audit.faint / image.channels
    audit.doubts[0] = 0
    sample, ty, tx = position_of(first, image.y.out, image.x.out)
    for t in range(count):
        top, left = ty * y.outputs, tx * x.outputs
        height, width = min(y.outputs, image.y.size - top), min(x.outputs, image.x.size - left)
        pixels = strided(pixel_shape, image.stride, width)
        all_bulk = splat(0, half)
        for c in range(0, image.channels, step):
            planes = source.data + (t * source.stride + c)
            bulk, mask = splat(0, half), magnitude_mask(half, image.channels - c)
            for j in range(x.inputs):
                column = load_tile(column_shape, planes, strided(column_shape, x.inputs * source.plane))
                store_tile(half + j * step, strided(outputs_of(y, half), x.inputs * step), transformed(y, column))
                bulk += leveraged_sum(y, magnitudes(column, mask)) * leverages[j]
                planes += source.plane
            all_bulk += bulk
            floor = noise_floor(audit, bulk)
            for i in range(height):
                row = transformed(x, load_tile(row_shape, half + i * x.inputs * step, strided(row_shape, step)))
                sizes, row_peaks = magnitudes(row, mask), peaks + i * x.outputs * step
                earlier = load_tile(pixel_shape, row_peaks, strided(pixel_shape, step))
                store_tile(row_peaks, strided(pixel_shape, step), larger_magnitude(sizes, earlier))
                start = sample * image.step + ((top + i) * image.x.size + left) * image.stride + c
                if starts_line(c, half):
                    fetch_rows(image.data + (start + ahead), pixels)
                    fetch_saved(finish, start + ahead, pixels)
                row = finished(without_noise(row, sizes, floor), finish, c, start, pixels, image.channels - c)
                store_tile(image.data + start, pixels, row, image.channels - c)
        least = math.inf if is_near_overflow(all_bulk) else lane_sum(all_bulk) * faint
        for i in range(height):
            for j in range(x.outputs):
                peak = peaks + (i * x.outputs + j) * step
                if not any_lane(load(peak) > least) and j < width and least:
                    add_doubt(audit.doubts, first + t, i, j)
                store(peak, splat(0, peak))
        sample, ty, tx = next_position(image.y.out, image.x.out, sample, ty, tx)


@footprint(from_spectrum)
def _(
    y: Transform, x: Transform, source: Spectrum, image: Image, finish: Finish, audit: Audit, first: Index, count: Index
) -> Accesses:
    pixels = pixels_under(image, np.arange(y.outputs), np.arange(x.outputs), first, count)
    yield reads(source.data, Along(y.inputs * x.inputs, source.plane), Along(count, source.stride), image.channels)
    yield reads(finish.bias, image.channels)
    yield reads(finish.saved, *pixels)
    yield writes(image.data, *pixels)
    yield writes(audit.doubts, 1)
