"""From users' kernel sizes, strides, paddings and dilations to the windows that kernels take."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastbp.graph.values import Shape
from fastbp.kernels.im2row import Axis, Window
from fastbp.support.checks import MAX_SIZE, per_axis

type Sizes = int | tuple[int, ...] | list[int]
type Padding = str | int | tuple[Any, ...] | list[Any]

MAX_ELEMENTS = 2**33  # in one sample of any tensor, or one parameter
MAX_AXES = 32


def along(settings: Sequence[Any], axes: Iterable[int | None], neutral: Any) -> tuple[Any, ...]:
    return tuple(neutral if axis is None else settings[axis] for axis in axes)


def check_rank(shape: Shape, axes: int) -> None:
    if len(shape) != axes + 1:
        names = ", ".join(["length"] if axes == 1 else [*["…"] * (axes - 3), "depth", "height", "width"][-axes:])
        raise ValueError(f"expected samples of shape ({names}, channels), got {shape}")


@dataclass(frozen=True)
class Sliding:
    """How a kernel slides along each axis, whatever the image's size."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, ...], ...] | None  # (before, after) for each axis, or None for "same"
    ceil_mode: bool = False

    @staticmethod
    def of(
        axes: int, kernel: Sizes, stride: Sizes, padding: Padding, dilation: Sizes, ceil_mode: bool = False
    ) -> Sliding:
        sizes = per_axis(kernel, "kernel_size", axes), per_axis(stride, "stride", axes)
        sliding = Sliding(*sizes, per_axis(dilation, "dilation", axes), None, ceil_mode)
        if isinstance(padding, str) and padding == "causal":
            return replace(sliding, padding=tuple((sliding.span(axis) - 1, 0) for axis in range(axes)))
        return replace(sliding, padding=_padding_pairs(padding, axes))

    def along(self, axes: Iterable[int | None]) -> Sliding:
        """Along just these axes. None stands for one that it leaves alone."""
        axes = list(axes)
        kernel, stride, dilation = (along(sizes, axes, 1) for sizes in (self.kernel, self.stride, self.dilation))
        return Sliding(kernel, stride, dilation, self.padding and along(self.padding, axes, (0, 0)), self.ceil_mode)

    def span(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def pair(self, axis: int, size: int) -> tuple[int, ...]:
        """The padding before and after an axis of this size."""
        if self.padding is not None:
            return self.padding[axis]
        total = max(0, (math.ceil(size / self.stride[axis]) - 1) * self.stride[axis] + self.span(axis) - size)
        return total // 2, total - total // 2

    def _axis(self, axis: int, size: int) -> Axis:
        stride, (before, after) = self.stride[axis], self.pair(axis, size)
        out = (size + before + after - self.span(axis) + (stride - 1) * self.ceil_mode) // stride + 1
        if self.ceil_mode and (out - 1) * stride >= size + before:  # no window starts in the padding after
            out -= 1
        if out < 1:
            raise ValueError(
                f"expected at least {self.span(axis) - before - after} cells along axis {axis} of a sample, for a "
                f"kernel that spans {self.span(axis)} with padding {before, after}, got {size}"
            )
        return Axis(size, out, self.kernel[axis], stride, self.dilation[axis], before)

    def axes(self, shape: Shape) -> list[Axis]:
        check_rank(shape, len(self.kernel))
        return [self._axis(axis, size) for axis, size in enumerate(shape[:-1])]

    def window(self, shape: Shape) -> Window:
        """For samples of one or two axes before the channels. One axis is the width of an image one line high."""
        y, x = [Axis(1, 1), *self.axes(shape)][-2:]
        check_size((y.out, x.out, shape[-1]), "the output")
        return Window(y, x, shape[-1])

    def output_shape(self, shape: Shape, channels: int) -> Shape:
        check_rank(shape, len(self.kernel))
        return *(size and self._axis(axis, size).out for axis, size in enumerate(shape[:-1])), channels

    def _axis_onto(self, axis: int, out: int, extra: int) -> Axis:
        size = out * self.stride[axis]
        before, after = self.pair(axis, size)
        if self.padding is not None:
            size += self.span(axis) - self.stride[axis] - before - after
        if size + extra < 1:
            raise ValueError(f"padding {before, after} leaves no output along axis {axis}, of size {out}")
        return Axis(size + extra, out, self.kernel[axis], self.stride[axis], self.dilation[axis], before)

    def axes_onto(self, shape: Shape, extras: tuple[int, ...]) -> list[Axis]:
        """Those whose output has this shape, over images with `extras` more cells than they need."""
        return [self._axis_onto(axis, out, extras[axis]) for axis, out in enumerate(shape[:-1])]

    def window_onto(self, shape: Shape, extras: tuple[int, ...], channels: int) -> Window:
        y, x = [Axis(1, 1), *self.axes_onto(shape, extras)][-2:]
        return Window(y, x, channels)

    def sizes_onto(self, shape: Shape, extras: tuple[int, ...]) -> Shape:
        """The sizes of those images."""
        check_rank(shape, len(self.kernel))
        return tuple(out and self._axis_onto(axis, out, extras[axis]).size for axis, out in enumerate(shape[:-1]))

    def paddings(self, shape: Shape) -> list[tuple[int, int]]:
        """For exporters: the cells before and after each axis, with which plain windows give the same output."""
        pairs = []
        for axis, size in enumerate(shape[:-1]):
            if size is None and (self.ceil_mode or (self.padding is None and self.stride[axis] > 1)):
                raise ValueError("its padding depends on the input's size, so that must be fixed")
            before, after = self.pair(axis, size or 1)
            pairs.append((before, max(after, self._axis(axis, size).after) if self.ceil_mode else after))
        return pairs

    def croppings(self, extras: tuple[int, ...]) -> list[tuple[int, int]]:
        """The cells that a transposed convolution drops before and after each axis. If negative, it adds them."""
        axes = [self._axis_onto(axis, MAX_SIZE * 4, extra) for axis, extra in enumerate(extras)]  # any size will do
        return [(axis.before, axis.after) for axis in axes]

    def check_pooling(self) -> Sliding:
        for axis, pair in enumerate(self.padding or ()):
            if max(pair) >= self.span(axis):
                raise ValueError(f"padding must be less than the window, {self.span(axis)}, got {pair}")
        return self


def _padding_pairs(padding: Padding, axes: int) -> tuple[tuple[int, ...], ...] | None:
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f'padding must be "same", "valid", "causal" or numbers, got {padding!r}')
        return None if padding == "same" else ((0, 0),) * axes
    each = padding if isinstance(padding, tuple | list) else [padding] * axes
    if axes == 1 and len(each) == 2:  # a lone (before, after)
        each = [each]
    if len(each) != axes:
        raise ValueError(
            f"padding must have a number or a (before, after) pair for each of {axes} axes, got {padding!r}"
        )
    return tuple(per_axis(pair, "padding", 2, least=0) for pair in each)


def check_size(shape: Shape, name: str) -> None:
    if len(shape) > MAX_AXES:
        raise ValueError(f"{name} would have {len(shape)} axes, over the limit of {MAX_AXES}")
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(f"{name} would have shape {shape}, over the limit of {MAX_ELEMENTS:,} elements")


def check_groups(inputs: int, filters: int, groups: int) -> None:
    if inputs % groups or filters % groups:
        raise ValueError(f"expected channels in and out that divide into {groups} groups, got {inputs} and {filters}")


@dataclass(frozen=True)
class Convolution:
    window: Window
    filters: int
    groups: int = 1

    def __post_init__(self) -> None:
        check_groups(self.window.channels, self.filters, self.groups)

    @staticmethod
    def dense(shape: tuple[int, ...], units: int) -> Convolution:
        rows = math.prod(shape[:-1])
        return Convolution(Window(Axis(1, 1), Axis(rows, rows), shape[-1]), units)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.window.y.size, self.window.x.size, self.window.channels

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.window.y.out, self.window.x.out, self.filters

    @property
    def positions(self) -> int:
        return self.window.y.out * self.window.x.out

    @property
    def taps(self) -> int:
        return self.window.y.kernel * self.window.x.kernel

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.window.channels == self.filters
