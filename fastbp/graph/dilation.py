"""A dilated convolution at stride 1, written as a plain one, to which Winograd applies.

With dilation d, the pixels d apart form images of their own. Those are laid side by side, each with its padding.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from fastbp.graph.geometry import Sliding
from fastbp.graph.ops.linear import Convolve
from fastbp.graph.ops.shapes import Pad, Slice, Transpose, View
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Shape
from fastbp.kernels.im2row import Axis


class Undilated(NamedTuple):
    """`op` on images of `shape` gives the results of the dilated convolution, whose axes these are, among others."""

    op: Convolve
    shape: Shape
    y: Axis
    x: Axis

    def emit(self, images: Symbolic, w: Symbolic, *bias: Symbolic) -> Symbolic:
        y, x = self.y, self.x
        output_sizes = (y.out, x.out)[: images.ndim - 2]
        images, w = emit(View((y.size, x.size, -1)), images), emit(View((y.kernel, x.kernel, *w.shape[-2:])), w)
        widths = [(axis.before, _padded_size(axis) - axis.before - axis.size) for axis in (y, x)]
        padded = emit(Pad((*widths, (0, 0))), images, 0)
        # Along y nothing need move: d lines count as one long one.
        apart = _swapped(padded, _padded_size(y), _padded_size(x) // x.dilation, x.dilation)
        results = emit(self.op, emit(View(self.shape), apart), w, *bias)
        height = results.value.shape[0] * y.dilation
        together = _swapped(results, height, x.dilation, _padded_size(x) // x.dilation)
        whole = emit(View((height, _padded_size(x), -1)), together)
        wanted = emit(Slice(((0, y.out, 1), (0, x.out, 1), (None, None, None))), whole)
        return emit(View((*output_sizes, -1)), wanted)


def _padded_size(axis: Axis) -> int:
    return math.ceil(axis.reach / axis.dilation) * axis.dilation


def _swapped(images: Symbolic, height: int, outer: int, inner: int) -> Symbolic:
    """Each line, as (outer, inner) pixels, transposed."""
    return emit(Transpose((0, 2, 1, 3)), emit(View((height, outer, inner, -1)), images))


def undilated(op: Convolve, shape: Shape) -> Undilated | None:
    """For samples of this shape, if most of the results would be wanted. A signal is an image one pixel wide."""
    sliding = op.sliding
    if max(sliding.stride) > 1 or max(sliding.dilation) == 1:
        return None
    y, x = [*sliding.axes(shape), Axis(1, 1)][:2]
    if any(min(axis.before, axis.after) < 0 or _padded_size(axis) > 2 * axis.out for axis in (y, x)):
        return None
    plain = Sliding((y.kernel, x.kernel), (1, 1), (1, 1), ((0, 0), (0, x.kernel - 1)))
    side_by_side = _padded_size(y) // y.dilation, y.dilation * _padded_size(x), shape[-1]
    return Undilated(replace(op, sliding=plain), side_by_side, y, x)
