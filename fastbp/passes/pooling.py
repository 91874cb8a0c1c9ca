"""Max-pooling, and the layers that are a fixed weighting along each axis: average pooling and upsampling."""

import math
from dataclasses import dataclass

import numpy as np

from fastbp.kernels import pooling
from fastbp.kernels.activations import Elementwise
from fastbp.kernels.im2row import Window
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
    plan: Plan, x: Tensor, window: Window, f: Elementwise | None = None, out: Reference | None = None
) -> tuple[Tensor, Tensor]:
    """f(the maxima), and where in its window each was."""
    shape = window.y.out, window.x.out, window.channels
    y, winners = plan.output(shape, out), plan.tensor(shape)
    block = plan.rows(shape[0], math.ceil(x.size / shape[0]))
    pooled = pooling.Pooled(y.at(block.sample), winners.at(block.sample))
    tile = _row_tile(plan, x.channels)
    block.call(pooling.max_pool, tile, x.at(block.sample), pooled, window, f, block.first, block.count)
    return y, winners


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

    def transposed(self) -> "AxisWeights":
        return AxisWeights(self.out, self.size, self.inputs, self.outputs, self.weights)

    def for_kernel(self, dtype: np.dtype) -> pooling.Mixing:
        order = np.argsort(self.outputs, kind="stable")
        starts = np.searchsorted(self.outputs[order], np.arange(self.out + 1))
        return pooling.Mixing(self.size, self.out, starts, self.inputs[order], self.weights[order].astype(dtype))


def resample(plan: Plan, x: Tensor, along_y: AxisWeights, along_x: AxisWeights) -> Tensor:
    y = plan.tensor((along_y.out, along_x.out, x.channels))
    block = plan.rows(along_y.out, math.ceil((x.size + y.size) / along_y.out))
    mixings = along_y.for_kernel(plan.dtype), along_x.for_kernel(plan.dtype)
    tile, pointers = _row_tile(plan, x.channels), (x.at(block.sample), y.at(block.sample))
    block.call(pooling.resample, tile, *pointers, *mixings, x.channels, block.first, block.count)
    return y
