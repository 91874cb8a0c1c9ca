"""Ways to see a convolution as another one that runs faster. All rearrange by im2row and col2im."""

import math
from dataclasses import dataclass

from fastbp.graph.geometry import Convolution
from fastbp.kernels import im2row
from fastbp.kernels.im2row import Axis, Window
from fastbp.lowering import thresholds
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference
from fastbp.simd.cpu import CPU


@dataclass(frozen=True)
class Regrouping:
    """`inner` gives the same result, on φ(x) for the window `image`, and φ(F) for the window `filters`."""

    inner: Convolution
    image: Window
    filters: Window
    adds_zeros: bool  # to the filters, so that a window takes in pixels that are not its own

    def _size(self) -> int:
        return self.inner.taps * self.inner.window.channels * self.inner.filters

    def expand(self, plan: Plan, w: Reference) -> Reference:
        expanded = plan.buffer(self._size())
        block = plan.split(self.filters.y.out)
        block.call(im2row.im2row, w, expanded, self.filters, block.first, block.count)
        return expanded

    def gradient_buffer(self, plan: Plan) -> Reference:
        return plan.buffer(self._size())

    def fold(self, plan: Plan, expanded: Reference, dw: Reference) -> None:
        block = plan.split(self.filters.y.size)
        block.call(im2row.col2im, expanded, dw, self.filters, block.first, block.count)


def without_stride(conv: Convolution) -> Regrouping | None:
    """With each stride × stride block of pixels as one pixel, the stride is 1, and Winograd applies."""
    y, x, channels = conv.window
    if conv.groups > 1 or y.stride * x.stride == 1 or any(a.dilation > 1 or a.kernel < a.stride for a in (y, x)):
        return None
    inner, image, filters = [], [], []
    for axis in (y, x):
        taps = math.ceil(axis.kernel / axis.stride)
        inner.append(Axis(axis.out + taps - 1, axis.out, taps))
        image.append(Axis(axis.size, axis.out + taps - 1, axis.stride, axis.stride, 1, axis.before))
        filters.append(Axis(axis.kernel, taps, axis.stride, axis.stride))
    wider = Convolution(Window(inner[0], inner[1], channels * y.stride * x.stride), conv.filters)
    filter_window = Window(filters[0], filters[1], channels * conv.filters)
    adds_zeros = any(axis.kernel % axis.stride for axis in (y, x))
    return Regrouping(wider, Window(image[0], image[1], channels), filter_window, adds_zeros)


def _piece_size(axis: Axis, other: Axis) -> int:
    """The whole kernel if Winograd's tiles can take it. Otherwise a piece, if possible one that leaves no remainder."""
    longest, pieces = thresholds.PIECES_OF_ONE_AXIS if other.kernel == 1 else thresholds.PIECES_OF_TWO_AXES
    return axis.kernel if axis.kernel <= longest else min(pieces, key=lambda piece: -axis.kernel % piece)


def in_pieces(conv: Convolution) -> Regrouping | None:
    """With the pixels under the starts of a long kernel's pieces as one pixel, it is short, and Winograd applies."""
    y, x, channels = conv.window
    inner, image, filters = [], [], []
    for axis, piece in ((y, _piece_size(y, x)), (x, _piece_size(x, y))):
        count, size = math.ceil(axis.kernel / piece), axis.out + piece - 1
        spacing = piece if count > 1 else 1
        inner.append(Axis(size, axis.out, piece))
        image.append(Axis(axis.size, size, count, 1, spacing, axis.before))
        filters.append(Axis(axis.kernel, piece, count, 1, spacing))
    pieces = image[0].kernel * image[1].kernel
    is_plain = conv.groups == 1 and all(axis.stride == axis.dilation == 1 for axis in (y, x))
    if not (is_plain and 1 < pieces <= thresholds.MOST_PIECES):
        return None
    shorter = Convolution(Window(inner[0], inner[1], channels * pieces), conv.filters)
    filter_window = Window(filters[0], filters[1], channels * conv.filters)
    return Regrouping(shorter, Window(image[0], image[1], channels), filter_window, shorter.taps * pieces > conv.taps)


def with_wider_rows(plan: Plan, conv: Convolution) -> Regrouping | None:
    """With too few filters to fill the vectors, neighbouring outputs count as one, under shifted filters."""
    if plan.precision == "exact":  # equal windows could be summed in different blocks
        return None
    y, x, channels = conv.window
    lanes = CPU.lanes(plan.dtype)

    def cost(count: int) -> float:
        vectors = math.ceil(count * conv.filters / lanes)
        return (x.kernel + (count - 1) * x.stride) * max(vectors, thresholds.NARROW_TILE_COST) / count

    count = min((count for count in range(1, thresholds.MOST_JOINED + 1) if x.out % count == 0), key=cost)
    if conv.groups > 1 or x.dilation > 1 or conv.taps == 1 or cost(count) > thresholds.WORTH_CHANGING * cost(1):
        return None
    kernel = x.kernel + (count - 1) * x.stride
    wide = Axis(x.size, x.out // count, kernel, count * x.stride, 1, x.before)
    # Tap k of copy n is tap k − n·stride of the filters: a window that runs backwards, over lines of (tap, channel).
    shifts = Axis(x.kernel * channels, kernel * channels, count, 1, -x.stride * channels)
    return Regrouping(
        Convolution(Window(y, wide, channels), count * conv.filters),
        Window(Axis(y.size, y.size), Axis(x.size, x.size), channels),
        Window(Axis(y.kernel, y.kernel), shifts, conv.filters),
        adds_zeros=True,
    )
