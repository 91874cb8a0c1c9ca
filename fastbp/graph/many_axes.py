"""Windows over three or more axes, written as windows over fewer. Kernels and gradients then know only one and two.

A convolution takes the taps of its first axis as more channels, and stacks the slices along that axis into one tall
image, with enough zeros between them. A pool or a resampling goes over the last axis first, and then over the others.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from fastbp.graph.geometry import Sliding
from fastbp.graph.ops.linear import Convolve, ConvolveTransposed
from fastbp.graph.ops.shapes import Pad, Slice, Transpose, View
from fastbp.graph.ops.windows import Adjoint, Patches, Separable
from fastbp.graph.symbolic import Symbolic, emit, emit_all
from fastbp.graph.values import Op, Shape
from fastbp.kernels.im2row import Axis

MOST_AXES = 2  # that kernels take
WHOLE = (None, None, None)


def emit_with_few_axes(op: Op, x: Symbolic, *others: Symbolic) -> list[Symbolic]:
    """As `emit_all`, but an op that is written in another way gives no by-products."""
    if len(x.value.shape) - 1 > MOST_AXES:
        if isinstance(op, Convolve):
            return [_convolve(op, x, *others)]
        if isinstance(op, ConvolveTransposed):
            return [_convolve_transposed(op, x, *others)]
        if isinstance(op, Separable):
            return [_axis_by_axis(op, x)]
    return emit_all(op, x, *others)


def _view(x: Symbolic, *shape: int) -> Symbolic:
    return emit(View(shape), x)


def _axis_by_axis(op: Separable, x: Symbolic) -> Symbolic:
    """In this order, the first of equal maxima is the same as in one window."""
    *outer, width, channels = x.value.shape
    lines = emit(op.along([None, len(outer)]), _view(x, math.prod(outer), width, channels))
    (y, *_) = emit_with_few_axes(op.along(range(len(outer))), _view(lines, *outer, -1))
    return _view(y, *y.value.shape[:-1], -1, channels)


def _unfolding(depth: Axis, shape: Shape, groups: int) -> tuple[Patches, Shape]:
    """The op that gathers the first axis's taps, within each group, and the shape in which it takes such samples."""
    sliding = Sliding((depth.kernel, 1), (depth.stride, 1), (depth.dilation, 1), ((depth.before, depth.after), (0, 0)))
    return Patches(sliding), (depth.size, math.prod(shape[1:-1]) * groups, shape[-1] // groups)


def _taps_as_channels(w: Symbolic) -> Symbolic:
    _, *kernel, _, last = w.value.shape
    moved = emit(Transpose((*range(1, len(kernel) + 1), 0, len(kernel) + 1, len(kernel) + 2)), w)
    return _view(moved, *kernel, -1, last)


def _stacked(sliding: Sliding, height: Axis, others: Sequence[Axis]) -> Sliding:
    """For the tall image, in which each stride of lines gives one line."""
    rest = sliding.along(range(1, len(sliding.kernel)))
    first = height.before, rest.span(0) - height.stride - height.before
    return replace(rest, padding=(first, *((axis.before, axis.after) for axis in others)))


def _with_height(x: Symbolic, height: int) -> Symbolic:
    """Each slice gets lines of zeros after its own, or loses its last ones."""
    _, own, *rest = x.value.shape
    if height > own:
        return emit(Pad(((0, 0), (0, height - own), *[(0, 0)] * len(rest))), x, 0)
    return x if height == own else emit(Slice((WHOLE, (0, height, 1), *[WHOLE] * len(rest))), x)


def _lines_for(height: Axis) -> int:
    """Of each slice's output, so that no window reaches into another slice."""
    return max(height.out, math.ceil((height.size + max(height.before, height.after)) / height.stride))


def _convolve(op: Convolve, x: Symbolic, w: Symbolic, *bias: Symbolic) -> Symbolic:
    depth, height, *others = op.sliding.axes(x.value.shape)
    x = _with_height(x, _lines_for(height) * height.stride)
    _, _, *rest, channels = shape = x.value.shape
    unfold, unfolded_from = _unfolding(depth, shape, op.groups)
    tall = _view(emit(unfold, _view(x, *unfolded_from)), -1, *rest, depth.kernel * channels)
    inner = Convolve(_stacked(op.sliding, height, others), op.groups)
    (y, *_) = emit_with_few_axes(inner, tall, _taps_as_channels(w), *bias)
    return _with_height(_view(y, depth.out, -1, *y.value.shape[1:]), height.out)


def _convolve_transposed(op: ConvolveTransposed, x: Symbolic, w: Symbolic, *bias: Symbolic) -> Symbolic:
    """The adjoint of each step of `_convolve`, in reverse."""
    depth, height, *others = op.sliding.axes_onto(x.value.shape, op.output_padding)
    tall = _view(_with_height(x, _lines_for(height)), -1, *x.value.shape[2:])
    inner = ConvolveTransposed(_stacked(op.sliding, height, others), op.groups, (0,) * (1 + len(others)))
    (unfolded, *_) = emit_with_few_axes(inner, tall, _taps_as_channels(w))
    sizes = depth.size, _lines_for(height) * height.stride, *(axis.size for axis in others)
    shape = *sizes, w.value.shape[-2] * op.groups
    y = _with_height(_view(emit(Adjoint(*_unfolding(depth, shape, op.groups)), unfolded), *shape), height.size)
    return y + bias[0] if bias else y
