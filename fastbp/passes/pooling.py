"""Max-pooling, and the layers that are a fixed weighting along each axis: average pooling and upsampling."""

import math
from dataclasses import dataclass

import numpy as np

from fastbp.kernels import pooling
from fastbp.kernels.activations import Elementwise
from fastbp.kernels.im2row import Window
from fastbp.passes.reductions import LINE
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.cpu import CPU
from fastbp.simd.values import Shape


def _row_tile(plan: Plan, channels: int) -> Shape:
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
    tile = _row_tile(plan, x.channels)
    block.call(pooling.max_pool, tile, x.at(block.sample), pooled, window, f, block.first, block.count)
    return y


def max_pool_backward(
    plan: Plan, delta: Tensor, winners: Tensor, window: Window, out: Reference | None = None
) -> Tensor:
    dx = plan.output((window.y.size, window.x.size, window.channels), out)
    block = plan.rows(window.y.size, window.x.size * window.channels)
    pooled, tile = pooling.Pooled(delta.at(block.sample), winners.at(block.sample)), _row_tile(plan, dx.channels)
    block.call(pooling.max_pool_backward, tile, pooled, dx.at(block.sample), window, block.first, block.count)
    return dx


@dataclass(frozen=True)
class AxisWeights:
    """A sparse (out, size) matrix, as its entries."""

    size: int
    out: int
    outputs: np.ndarray
    inputs: np.ndarray
    weights: np.ndarray

    @staticmethod
    def identity(size: int) -> "AxisWeights":
        return AxisWeights(size, size, np.arange(size), np.arange(size), np.ones(size))

    def transposed(self) -> "AxisWeights":
        return AxisWeights(self.out, self.size, self.inputs, self.outputs, self.weights)

    def for_kernel(self, dtype: np.dtype) -> pooling.Mixing:
        order = np.argsort(self.outputs, kind="stable")
        starts = np.searchsorted(self.outputs[order], np.arange(self.out + 1))
        return pooling.Mixing(self.size, self.out, starts, self.inputs[order], self.weights[order].astype(dtype))


def resample(plan: Plan, x: Tensor, along_y: AxisWeights, along_x: AxisWeights) -> Tensor:
    """One axis at a time, if that saves terms, or lets few channels fill the vectors a whole line at a time."""
    channels, overlaps = x.channels, len(along_y.weights) >= 2 * max(along_y.size, along_y.out)
    if along_y.out == along_y.size == 1 or not (overlaps or channels <= LINE):
        return _resample(plan, x, along_y, along_x)

    def by_lines(image: Tensor, width: int) -> Tensor:
        lines = _resample(plan, image.reshape((along_y.size, 1, width * channels)), along_y, AxisWeights.identity(1))
        return lines.reshape((along_y.out, width, channels))

    # The pass along x goes pixel by pixel, so it gets the side with fewer lines.
    if along_y.out < along_y.size:
        return _resample(plan, by_lines(x, along_x.size), AxisWeights.identity(along_y.out), along_x)
    return by_lines(_resample(plan, x, AxisWeights.identity(along_y.size), along_x), along_x.out)


def _resample(plan: Plan, x: Tensor, along_y: AxisWeights, along_x: AxisWeights) -> Tensor:
    y = plan.tensor((along_y.out, along_x.out, x.channels))
    block = plan.rows(along_y.out, math.ceil((x.size + y.size) / along_y.out))
    mixings = along_y.for_kernel(plan.dtype), along_x.for_kernel(plan.dtype)
    tile, pointers = _row_tile(plan, x.channels), (x.at(block.sample), y.at(block.sample))
    block.call(pooling.resample, tile, *pointers, *mixings, x.channels, block.first, block.count)
    return y
