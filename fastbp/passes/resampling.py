"""The layers that are a fixed weighting along each axis: average pooling and upsampling."""

import math
from dataclasses import dataclass

import numpy as np

from fastbp.kernels import resampling
from fastbp.passes.pooling import row_tile
from fastbp.passes.reductions import LINE
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Tensor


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

    def for_kernel(self, dtype: np.dtype) -> resampling.Mixing:
        order = np.argsort(self.outputs, kind="stable")
        starts = np.searchsorted(self.outputs[order], np.arange(self.out + 1))
        return resampling.Mixing(self.size, self.out, starts, self.inputs[order], self.weights[order].astype(dtype))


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
    tile, pointers = row_tile(plan, x.channels), (x.at(block.sample), y.at(block.sample))
    block.call(resampling.resample, tile, *pointers, *mixings, x.channels, block.first, block.count)
    return y
