"""Ops without weights that slide a window over signals, images or volumes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from fastbp.graph.geometry import Sliding, along, check_rank
from fastbp.graph.values import Kind, Op, Shape, Value

Axes = Iterable[int | None]


class Separable(Op):
    """It could go over one axis after another."""

    def along(self, axes: Axes) -> Self:
        """The op for just these of its axes. None stands for an axis that it leaves alone."""
        raise NotImplementedError


@dataclass(frozen=True)
class Pool(Separable):
    sliding: Sliding

    def along(self, axes: Axes) -> Self:
        return replace(self, sliding=self.sliding.along(axes))

    def infer(self, x: Value) -> Sequence[Value]:
        return [x.like(self.sliding.output_shape(x.shape, x.shape[-1]))]


class MaxPool(Pool):
    """x → (the maxima, where in its window each was)"""

    def infer(self, x: Value) -> Sequence[Value]:
        (maxima,) = super().infer(x)
        return maxima, maxima.like(kind=Kind.OFFSET)


class Resampling(Separable):
    """A fixed weighting along each axis but the last."""


@dataclass(frozen=True)
class AveragePool(Pool, Resampling):
    counts_padding: bool


@dataclass(frozen=True)
class Enlarge(Resampling):
    """By whole factors: it repeats, or else interpolates."""

    factors: tuple[int, ...]
    repeats: bool

    def along(self, axes: Axes) -> Self:
        return replace(self, factors=along(self.factors, axes, 1))

    def infer(self, x: Value) -> Sequence[Value]:
        sizes = (size and size * factor for size, factor in zip(x.shape, self.factors, strict=False))
        return [x.like((*sizes, x.shape[-1]))]


@dataclass(frozen=True)
class Refit(Resampling):
    """To these sizes, where None keeps a size. The method is "nearest", "linear", "corners" or "average"."""

    sizes: tuple[int | None, ...]
    method: str

    def along(self, axes: Axes) -> Self:
        return replace(self, sizes=along(self.sizes, axes, None))

    def infer(self, x: Value) -> Sequence[Value]:
        check_rank(x.shape, len(self.sizes))
        return [x.like((*(new or old for new, old in zip(self.sizes, x.shape, strict=False)), x.shape[-1]))]


@dataclass(frozen=True)
class Extend(Resampling):
    """Pads with the input's own elements, in one of `np.pad`'s modes."""

    widths: tuple[tuple[int, ...], ...]  # before and after, for each axis
    mode: str

    def along(self, axes: Axes) -> Self:
        return replace(self, widths=along(self.widths, axes, (0, 0)))

    def infer(self, x: Value) -> Sequence[Value]:
        sizes = []
        for size, pair in zip(x.shape, self.widths, strict=False):
            if size and max(pair) > {"reflect": size - 1, "wrap": size}.get(self.mode, max(pair)):
                raise ValueError(f"an axis of {size} cells is too short to give padding of {pair} in this mode")
            sizes.append(size and size + sum(pair))
        return [x.like((*sizes, x.shape[-1]))]


class Patches(Op):
    """(H, W, C) → φ(x), of (OH·OW, kh·kw, C)"""

    def __init__(self, sliding: Sliding) -> None:
        self.sliding = sliding

    def infer(self, x: Value) -> Sequence[Value]:
        y_axis, x_axis, channels = self.sliding.window(x.shape)
        return [x.like((y_axis.out * x_axis.out, y_axis.kernel * x_axis.kernel, channels))]


@dataclass(frozen=True)
class Adjoint(Op):
    """The gradient of an op that only moves and adds up its input, which had this shape.

    After δ, it takes whatever tells where things went: a pool's winners, or the indices that were taken.
    """

    forward: Op
    shape: Shape

    def infer(self, delta: Value, *_: Value) -> Sequence[Value]:
        return [delta.like(self.shape)]
