"""Convolutions. PyTorch's filters lie with their own axis first, and fastbp's kernels take them with it last.

Where that move would cost more than moving the data, a convolution is written as a dense layer, which takes either.
"""

import math
from collections.abc import Sequence

from fastbp.graph.geometry import Sliding
from fastbp.graph.ops.windows import Adjoint, Patches
from fastbp.graph.symbolic import emit
from fastbp.layers import linear
from fastbp.lowering import thresholds
from fastbp.torch.held import Held, channels_last
from fastbp.torch.rules.arithmetic import add
from fastbp.torch.rules.products import dense, sizes
from fastbp.torch.rules.shapes import transpose
from fastbp.torch.rules.table import READER, calling, rule


def _as_matrix(weight: Held) -> tuple[Held, bool]:
    """A row for each of its first axis, as it lies. Also tells whether a row goes tap by tap, or channel by channel."""
    is_by_taps = weight.long(weight.order)[-1:] == (1,)
    in_order = weight.permuted(channels_last(weight.ndim)) if is_by_taps else weight
    return in_order.reshaped((weight.shape[0], math.prod(weight.shape[1:]))), is_by_taps


def _from_patches(x: Held, weight: Held, bias: Held | None, sliding: Sliding) -> Held:
    """φ(x)·F"""
    batch, filters, *positions = READER.get().result.shape
    matrix, is_by_taps = _as_matrix(weight)
    patches = emit(Patches(sliding), x.as_images())
    rows = Held.of(patches, (batch, *patches.value.shape), (0, 1, 2, 3))
    rows = (rows if is_by_taps else transpose(rows, 2, 3)).reshaped((*rows.shape[:2], matrix.shape[1]))
    return transpose(dense(rows, 2, transpose(matrix), bias), 1, 2).reshaped((batch, filters, *positions))


def _onto_patches(x: Held, weight: Held, bias: Held | None, sliding: Sliding) -> Held:
    """col2im(x·Fᵀ), which is a transposed convolution."""
    batch, filters, *positions = shape = tuple(READER.get().result.shape)
    matrix, is_by_taps = _as_matrix(weight)
    pixels, taps = math.prod(x.shape[2:]), math.prod(sliding.kernel)
    rows = dense(Held.of(x.as_images(), (batch, pixels, x.shape[1]), (0, 1, 2)), 2, matrix, None)
    rows = rows.reshaped((batch, pixels, taps, filters) if is_by_taps else (batch, pixels, filters, taps))
    patches = rows.arranged((1, 2, 3) if is_by_taps else (1, 3, 2))
    y = Held.of(emit(Adjoint(Patches(sliding), (*positions, filters)), patches), shape, channels_last(x.ndim))
    return add(y, bias.reshaped((filters, *[1] * len(positions)))) if bias else y


@rule("convolution")
def convolve(
    x: Held,
    weight: Held,
    bias: Held | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Held:
    reader, kernel, axes = READER.get(), weight.shape[2:], weight.ndim - 2
    settings = {"stride": stride, "padding": padding, "dilation": dilation}
    settings |= {"output_padding": output_padding} if transposed else {}
    options = {name: sizes(setting, axes) for name, setting in settings.items()}
    kind = getattr(linear, f"ConvTranspose{axes}d" if transposed else f"Conv{axes}d")
    filters = weight.shape[1] * groups if transposed else weight.shape[0]
    layer = kind(filters, sizes(kernel, axes), **options, groups=groups, bias=bias is not None)
    if groups == 1 and not reader.keeps_layers:
        if {*kernel, *stride} == {1} and not (transposed or any(padding)):
            return dense(x, 1, transpose(weight.reshaped(weight.shape[:2])), bias)
        rows = math.prod(x.shape if transposed else reader.result.shape) // weight.shape[0]
        has_few_rows = rows <= min(thresholds.MOST_PATCH_ROWS, weight.shape[0] / thresholds.PATCH_COST)
        if has_few_rows and axes < 3 and not any(output_padding):
            return (_onto_patches if transposed else _from_patches)(x, weight, bias, layer.sliding())
    return x.on_images(calling(layer, (*channels_last(weight.ndim)[1:], 0), weight=weight, bias=bias))
