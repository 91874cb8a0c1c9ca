"""The ops that are a fixed weighting along each axis: average pooling, resizing and padding from within."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastbp.graph.ops.windows import AveragePool, Enlarge, Extend, Refit, Resampling
from fastbp.graph.values import Shape
from fastbp.kernels import resampling
from fastbp.kernels.im2row import Axis
from fastbp.kernels.resampling import Mixing
from fastbp.lowering import thresholds
from fastbp.lowering.pooling import row_tile
from fastbp.lowering.thresholds import LINE
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Tensor
from fastbp.simd.cpu import CPU
from fastbp.simd.values import TileShape


@dataclass(frozen=True)
class AxisWeights:
    """An (out, size) matrix whose row o has entries from starts[o] to stops[o], neither of which ever falls."""

    size: int
    starts: np.ndarray
    stops: np.ndarray

    @property
    def out(self) -> int:
        return len(self.starts)

    @property
    def terms(self) -> int:
        return int((self.stops - self.starts).sum())

    def _columns(self) -> tuple[int, np.ndarray, np.ndarray]:
        """The size, starts and stops of its transpose."""
        inputs = np.arange(self.size)
        return self.out, np.searchsorted(self.stops, inputs, "right"), np.searchsorted(self.starts, inputs, "right")

    def windows(self) -> tuple[np.ndarray, np.ndarray]:
        """For exporters, of one that is banded: each row's columns and their entries.

        Short rows repeat their last column with an entry of 0, so that no NaN comes in from outside a window.
        """
        mixing, last = self.for_kernel(np.dtype(np.float64)), self.stops[:, None] - 1
        columns = self.starts[:, None] + np.arange(max(self.stops - self.starts))
        entries = mixing.scales[:, None] * mixing.weights.take(mixing.shifts[:, None] + columns, mode="clip")
        return np.minimum(columns, last), np.where(columns <= last, entries, 0)

    def _mixing(self, shifts: np.ndarray, weights: np.ndarray, scales: np.ndarray, dtype: np.dtype) -> Mixing:
        return Mixing(self.size, self.out, self.starts, self.stops, shifts, weights.astype(dtype), scales.astype(dtype))

    def transposed(self) -> AxisWeights:
        raise NotImplementedError

    def for_kernel(self, dtype: np.dtype) -> Mixing:
        raise NotImplementedError


@dataclass(frozen=True)
class Box(AxisWeights):
    """Its entry (o, i) is row_factors[o]·column_factors[i]."""

    row_factors: np.ndarray
    column_factors: np.ndarray

    @staticmethod
    def means(size: int, starts: np.ndarray, stops: np.ndarray, counts: np.ndarray) -> Box:
        return Box(size, starts, stops, 1 / counts, np.ones(size))

    @staticmethod
    def picking(size: int, inputs: np.ndarray) -> Box:
        return Box.means(size, inputs, inputs + 1, np.ones(len(inputs)))

    @staticmethod
    def identity(size: int) -> Box:
        return Box.picking(size, np.arange(size))

    def transposed(self) -> Box:
        return Box(*self._columns(), self.column_factors, self.row_factors)

    def for_kernel(self, dtype: np.dtype) -> Mixing:
        return self._mixing(np.zeros(self.out, np.int64), self.column_factors, self.row_factors, dtype)


@dataclass(frozen=True)
class Tent(AxisWeights):
    """Linear interpolation: its entry (o, i) is 1 − |row_places[o] − column_places[i]|."""

    row_places: np.ndarray
    column_places: np.ndarray

    @staticmethod
    def at(size: int, places: np.ndarray) -> Tent:
        starts = places.astype(np.int64)
        return Tent(size, starts, np.minimum(starts + 2, size), places, np.arange(size))

    def transposed(self) -> Tent:
        return Tent(*self._columns(), self.column_places, self.row_places)

    def for_kernel(self, dtype: np.dtype) -> Mixing:
        counts = self.stops - self.starts
        shifts = np.cumsum(counts) - self.stops
        outputs = np.repeat(np.arange(self.out), counts)
        inputs = np.arange(self.terms) - shifts[outputs]
        weights = 1 - abs(self.row_places[outputs] - self.column_places[inputs])
        return self._mixing(shifts, weights, np.ones(self.out), dtype)


@dataclass(frozen=True)
class Ones(AxisWeights):
    """Row o has a 1 in each of the columns inputs[starts[o] : stops[o]], which may come in any order."""

    inputs: np.ndarray

    @staticmethod
    def picking(size: int, inputs: np.ndarray) -> Ones:
        return Ones(size, np.arange(len(inputs)), np.arange(len(inputs)) + 1, inputs)

    def transposed(self) -> Ones:
        counts = np.bincount(self.inputs, minlength=self.size)
        rows = np.repeat(np.arange(self.out), self.stops - self.starts)
        return Ones(self.out, counts.cumsum() - counts, counts.cumsum(), rows[np.argsort(self.inputs, kind="stable")])

    def for_kernel(self, dtype: np.dtype) -> Mixing:
        banded = self._mixing(np.zeros(self.out, np.int64), np.ones(self.terms), np.ones(self.out), dtype)
        return banded._replace(inputs=self.inputs)


def _averaging(axis: Axis, after: int, counts_padding: bool) -> Box:
    origins = np.arange(axis.out) * axis.stride - axis.before
    starts = np.maximum(origins, 0)
    stops = np.minimum(origins + axis.kernel, axis.size)
    counts = np.minimum(axis.kernel, axis.size + after - origins) if counts_padding else stops - starts
    return Box.means(axis.size, starts, stops, counts)


def _averages(op: AveragePool, shape: Shape) -> list[Box]:
    axes = enumerate(op.sliding.axes(shape))
    return [_averaging(axis, op.sliding.pair(number, axis.size)[1], op.counts_padding) for number, axis in axes]


def average_corrections(op: AveragePool, shape: Shape) -> np.ndarray:
    """For each output position, the factor from a mean over the whole zero-padded window to this op's mean."""
    factors = np.ones(())
    for along, kernel in zip(_averages(op, shape), op.sliding.kernel, strict=True):
        factors = np.multiply.outer(factors, kernel * along.row_factors)
    return factors


def _refitting(size: int, out: int, method: str) -> AxisWeights:
    outputs = np.arange(out)
    if out == size or method == "repeat":
        return Box.picking(size, outputs * size // out)
    if method == "nearest":  # PyTorch's rounding decides which is nearest
        places = outputs.astype(np.float32) * (np.float32(size) / np.float32(out))
        return Box.picking(size, np.minimum(places.astype(np.int64), size - 1))
    if method == "average":
        starts, stops = outputs * size // out, -(-(outputs + 1) * size // out)
        return Box.means(size, starts, stops, stops - starts)
    places = outputs * ((size - 1) / max(1, out - 1)) if method == "corners" else (outputs + 0.5) * (size / out) - 0.5
    return Tent.at(size, np.clip(places, 0, size - 1))


def weights_of(op: Resampling, shape: Shape) -> Sequence[AxisWeights]:
    """Along each axis but the last."""
    match op:
        case AveragePool():
            return _averages(op, shape)
        case Enlarge(factors=factors, repeats=repeats):
            method = "repeat" if repeats else "linear"
            return [_refitting(size, size * factor, method) for size, factor in zip(shape, factors, strict=False)]
        case Refit(sizes=sizes, method=method):
            return [_refitting(size, out or size, method) for size, out in zip(shape, sizes, strict=False)]
        case Extend(widths=widths, mode=mode):
            pairs = zip(shape, widths, strict=False)
            return [Ones.picking(size, np.pad(np.arange(size), pair, mode)) for size, pair in pairs]  # type: ignore[call-overload]
    raise NotImplementedError(op)


def resample(plan: Plan, x: Tensor, weights: Sequence[AxisWeights]) -> Tensor:
    """One axis at a time, if that saves terms, or lets most of the work go a whole line at a time."""
    along_y, along_x = [Box.identity(1), *weights][-2:]  # a signal is one line
    channels, overlaps = x.channels, along_y.terms >= 2 * max(along_y.size, along_y.out)
    has_few_lines = 4 * min(along_y.size, along_y.out) <= max(along_y.size, along_y.out)
    if along_y.out == along_y.size == 1 or not (overlaps or has_few_lines or channels <= LINE):
        return _resample(plan, x, along_y, along_x)

    def by_lines(image: Tensor, width: int) -> Tensor:
        lines = _resample(plan, image.reshape((along_y.size, 1, width * channels)), along_y, Box.identity(1))
        return lines.reshape((along_y.out, width, channels))

    # The pass along x goes pixel by pixel, so it gets the side with fewer lines.
    if along_y.out < along_y.size:
        return _resample(plan, by_lines(x, along_x.size), Box.identity(along_y.out), along_x)
    return by_lines(_resample(plan, x, Box.identity(along_y.size), along_x), along_x.out)


def _resample(plan: Plan, x: Tensor, along_y: AxisWeights, along_x: AxisWeights) -> Tensor:
    y = plan.tensor((along_y.out, along_x.out, x.channels))
    block = plan.rows(along_y.out, math.ceil((x.size + y.size) / along_y.out))
    mixings = along_y.for_kernel(plan.dtype), along_x.for_kernel(plan.dtype)
    long_tile = TileShape(1, thresholds.LONG_TILE, CPU.lanes(plan.dtype))
    tile = long_tile if x.channels >= 4 * long_tile.width else row_tile(plan, x.channels)
    pointers = x.at(block.sample), y.at(block.sample)
    block.call(resampling.resample, tile, *pointers, *mixings, x.channels, block.first, block.count)
    return y
