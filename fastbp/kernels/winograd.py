"""The two kernels of Winograd convolution: small tiles of an image go to a spectrum and back, by Y·tile·Xᵀ.

In the spectrum a convolution is one matrix product for each frequency. The same kernels transform images,
gradients and filters; only the matrices Y and X differ, and they are compiled in.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from fastbp.kernels.im2row import Axis
from fastbp.kernels.matmul import Finish, finished
from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.memory import inside_or, lanes, load_tile, local, store_tile, strided, zeros
from fastbp.simd.values import Shape, Static, Tile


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

    def transposed(self) -> "Transform":
        return Transform(tuple(zip(*self.matrix, strict=True)))


class Image(NamedTuple):
    """image[n, y, x, c] = data[((n·y.size + y)·x.size + x)·stride + c], covered by y.out × x.out tiles."""

    data: Pointer
    y: Axis
    x: Axis
    stride: int
    channels: Index


class Spectrum(NamedTuple):
    """spectrum[frequency, tile, c] = data[frequency·plane + tile·stride + c]. Rows are padded to whole vectors."""

    data: Pointer
    plane: int
    stride: int


@formula
def inputs_of(transform: Transform, like: Pointer) -> Shape:
    return Shape(transform.inputs, 1, lanes(like))


@formula
def outputs_of(transform: Transform, like: Pointer) -> Shape:
    return Shape(transform.outputs, 1, lanes(like))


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
        scaled = [(half[-1][0], tuple((round(w / half[-1][0], 15), j) for w, j in half)) for half in halves if half]
        results.append(weighted_sum([(scale, shared_sum(terms)) for scale, terms in scaled]))
    return Tile.stack(results)


@formula
def lines_or_padding(shape: Shape, image: Image, sample: Index, top: Index, padding: Pointer) -> tuple[Pointer, ...]:
    size = image.x.size * image.stride
    first = image.data + (sample * image.y.size + top) * size
    return tuple(inside_or(top + i, image.y.size, first + size * i, padding) for i in range(shape.rows))


@kernel
def to_spectrum(
    y: Transform, x: Transform, image: Image, padding: Pointer, out: Spectrum, first: int, count: int
) -> None:
    """out[:, t] = Y·tile·Xᵀ for `count` tiles from tile `first` on. `padding` is one image line of zeros."""
    step, column_shape, row_shape = lanes(padding), outputs_of(y, padding), inputs_of(x, padding)
    half = local(y.outputs * x.inputs * step, padding)  # Y·tile
    line, tx = first // image.x.out, first % image.x.out
    sample, ty = line // image.y.out, line % image.y.out
    for t in range(count):
        lines = lines_or_padding(inputs_of(y, padding), image, sample, ty * image.y.stride - image.y.before, padding)
        left = tx * image.x.stride - image.x.before
        for c in range(0, image.channels, step):
            for j in range(x.inputs):
                column = zeros(column_shape, half)
                if 0 <= left + j < image.x.size:
                    start = (left + j) * image.stride + c
                    column = transformed(y, load_tile(inputs_of(y, half), start, lines, image.channels - c))
                store_tile(half + j * step, strided(column_shape, x.inputs * step), column)
            target = out.data + (t * out.stride + c)
            for i in range(y.outputs):
                row = transformed(x, load_tile(row_shape, half + i * x.inputs * step, strided(row_shape, step)))
                store_tile(target, strided(outputs_of(x, half), out.plane), row)
                target += x.outputs * out.plane
        sample, ty, tx = next_tile(image, sample, ty, tx)


@kernel
def from_spectrum(
    y: Transform, x: Transform, source: Spectrum, image: Image, finish: Finish, first: int, count: int
) -> None:
    """tile = finish(Y·source[:, t]·Xᵀ) for `count` tiles from tile `first` on, as far as they lie in the image."""
    step, column_shape, row_shape = lanes(image.data), inputs_of(y, image.data), inputs_of(x, image.data)
    half = local(y.outputs * x.inputs * step, image.data)  # Y·source
    line, tx = first // image.x.out, first % image.x.out
    sample, ty = line // image.y.out, line % image.y.out
    for t in range(count):
        top, left = ty * y.outputs, tx * x.outputs
        pixels = strided(outputs_of(x, half), image.stride, image.x.size - left)
        for c in range(0, image.channels, step):
            planes = source.data + (t * source.stride + c)
            for j in range(x.inputs):
                column = load_tile(column_shape, planes, strided(column_shape, x.inputs * source.plane))
                store_tile(half + j * step, strided(outputs_of(y, half), x.inputs * step), transformed(y, column))
                planes += source.plane
            for i in range(min(y.outputs, image.y.size - top)):
                row = transformed(x, load_tile(row_shape, half + i * x.inputs * step, strided(row_shape, step)))
                start = ((sample * image.y.size + top + i) * image.x.size + left) * image.stride + c
                row = finished(row, finish, c, start, pixels, image.channels - c)
                store_tile(image.data + start, pixels, row, image.channels - c)
        sample, ty, tx = next_tile(image, sample, ty, tx)


@kernel
def next_tile(image: Image, sample: int, ty: int, tx: int) -> tuple[int, int, int]:
    if tx + 1 < image.x.out:
        return sample, ty, tx + 1
    return (sample, ty + 1, 0) if ty + 1 < image.y.out else (sample + 1, 0, 0)
