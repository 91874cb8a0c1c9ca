"""How Winograd's tiles cover a convolution, forward and backward, and which tiles to choose."""

import itertools
import math
from dataclasses import dataclass, replace

from fastbp.graph.geometry import Convolution
from fastbp.kernels.im2row import Axis, Window
from fastbp.kernels.images import Image
from fastbp.kernels.mending import Reach
from fastbp.kernels.winograd import Transform
from fastbp.lowering import thresholds
from fastbp.lowering.cook_toom import Matrices, matrices
from fastbp.lowering.shares import padded
from fastbp.runtime.plan import Plan
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.cpu import CPU


@dataclass(frozen=True)
class Tiling:
    """target = result(source(tiles of the input) · filter(F)), with a transform along each axis.

    The filters' gradient pairs the input with a `partner`, which is transformed by the transpose of `result`.
    """

    axes: tuple[Axis, ...]  # of the convolution
    along: tuple[Matrices, ...]
    source: tuple[Axis, ...]  # tiles, as windows over an image
    target: tuple[Axis, ...]
    partner: tuple[Axis, ...]
    is_flipped: bool = False  # it takes the filters' taps in reverse

    @staticmethod
    def forward(axes: tuple[Axis, ...], along: tuple[Matrices, ...]) -> Tiling:
        """Overlapping tiles of the input give adjacent tiles of the output."""
        steps = [m.result.outputs for m in along]
        target = tuple(Axis(a.out, math.ceil(a.out / step), step, step) for a, step in zip(axes, steps, strict=True))
        source = tuple(
            Axis(a.size, t.out, t.kernel + a.kernel - 1, t.stride, 1, a.before)
            for a, t in zip(axes, target, strict=True)
        )
        return Tiling(axes, along, source, target, target)

    @staticmethod
    def flipped(axes: tuple[Axis, ...], along: tuple[Matrices, ...]) -> Tiling:
        """Backward as a convolution of δ with flipped filters. Its tiles cover the input."""
        reversed_axes = tuple(Axis(a.out, a.size, a.kernel, before=a.kernel - 1 - a.before) for a in axes)
        return replace(Tiling.forward(reversed_axes, along), axes=axes, is_flipped=True)

    @staticmethod
    def adjoint(axes: tuple[Axis, ...], along: tuple[Matrices, ...]) -> Tiling:
        """Backward as the adjoint of each forward step. Its tiles cover the output, which may be smaller, but its
        target is the input's tiles one below the other, which col2im must then add up."""
        forward = Tiling.forward(axes, along)
        height, width = (axis.kernel for axis in forward.source)
        stacked = Axis(forward.count * height, forward.count, height, height), Axis(width, 1, width, width)
        return Tiling(axes, tuple(m.adjoint() for m in along), forward.target, stacked, forward.source)

    @property
    def scatters(self) -> bool:
        return self.target != self.partner

    @property
    def frequencies(self) -> int:
        return math.prod(m.filter.outputs for m in self.along)

    @property
    def count(self) -> int:
        """Tiles in one sample."""
        return math.prod(axis.out for axis in self.source)

    def transforms(self, name: str, transposed: bool = False) -> list[Transform]:
        return [getattr(m, name).transposed() if transposed else getattr(m, name) for m in self.along]

    def gradient_transforms(self) -> list[Transform]:
        """From the spectrum of the filters' gradient to its taps, in their usual order."""
        return [
            Transform(t.matrix[:: -1 if self.is_flipped else 1]) for t in self.transforms("filter", transposed=True)
        ]

    def filters(self, data: Pointer, stride: int, count: Index, step: int = 0) -> Image:
        """Filters as samples of one tile, whose pixels are the taps."""
        y, x = (Axis(m.filter.inputs, 1) for m in self.along)
        return Image(data, y, x, step, stride, count)

    def reaches(self) -> list[Reach]:
        """What the pixels of a target's tile sum, within their own tile of the source. Backward, taps are flipped."""
        reaches = []
        for axis, source in zip(self.axes, self.source, strict=True):
            shift = axis.kernel - 1 if self.scatters else 0
            windows = source._replace(kernel=axis.kernel, before=source.before + shift)
            reaches.append(Reach(windows, low=shift, high=shift + source.kernel))
        return reaches

    def scatter_window(self, channels: int) -> Window:
        return Window(self.partner[0], self.partner[1], channels)


def choose(plan: Plan, conv: Convolution, is_backward: bool, direct_taps: float) -> Tiling | None:
    """The tiling with the least work, if it beats a direct product over this many taps."""
    y, x, channels = conv.window
    if y.size == y.out == y.kernel == 1 and x.size % x.dilation == x.out % x.dilation == x.before % x.dilation == 0:
        # A dilated 1-D convolution is a plain one down the columns of an image `dilation` wide.
        sizes = x.size // x.dilation, x.out // x.dilation, x.kernel, x.stride, 1, x.before // x.dilation
        y, x = Axis(*sizes), Axis(x.dilation, x.dilation)
    is_plain = conv.groups == 1 and all(a.stride == a.dilation == 1 for a in (y, x))
    if (
        plan.precision == "exact"
        or not is_plain
        or conv.taps == 1
        or min(channels, conv.filters) < thresholds.LEAST_CHANNELS
    ):
        return None
    inputs, outputs = padded(channels, CPU.lanes(plan.dtype)), padded(conv.filters, CPU.lanes(plan.dtype))

    def options(axis: Axis, other: Axis) -> list[Matrices]:
        # With two axes, 7 points round too much beside a fill value, and 8 worse than 1e-5 anywhere.
        tiles = [1] if axis.kernel == 1 else [4, 6, 8] if other.kernel == 1 else [4, 5, 6]
        return [matrices(tile, axis.kernel) for tile in tiles if tile > axis.kernel or tile == 1]

    def cost(tiling: Tiling) -> float:
        moving = thresholds.IMAGE_COST * (inputs + outputs) + thresholds.SCATTER_COST * inputs * tiling.scatters
        per_tile = channels * outputs + moving
        return tiling.frequencies * (
            plan.capacity * tiling.count * per_tile + thresholds.FILTER_COST * inputs * outputs
        )

    kinds = (Tiling.flipped, Tiling.adjoint) if is_backward else (Tiling.forward,)
    candidates = [kind((y, x), along) for along in itertools.product(options(y, x), options(x, y)) for kind in kinds]
    best = min(candidates, key=cost, default=None)
    direct_cost = plan.capacity * conv.positions * direct_taps * channels * outputs
    return best if best and cost(best) < thresholds.WORTH_CHANGING * direct_cost else None


def repays_copies(plan: Plan, plain: Convolution, dilated: Convolution) -> bool:
    """Whether Winograd on the plain one, and rearranging its images, beats a direct product on the dilated one."""
    if choose(plan, dilated, False, dilated.taps):  # a signal whose length the dilation divides needs no copy
        return False
    channels, filters = plain.window.channels, plain.filters
    copies = 1 if plain.window.x.kernel == 1 else 2  # on each side: to pad, and perhaps to transpose
    copying_taps = copies * thresholds.REARRANGING_COST * (channels + filters) / (channels * filters)
    direct_taps = dilated.taps * dilated.positions / plain.positions - copying_taps
    return choose(plan, plain, False, direct_taps) is not None
