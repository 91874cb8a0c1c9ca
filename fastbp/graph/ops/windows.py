"""Ops without weights that slide a window over images or signals."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastbp.graph.geometry import Sliding
from fastbp.graph.values import Kind, Op, Shape, Value


class MaxPool(Op):
    """x → (the maxima, where in its window each was)"""

    def __init__(self, sliding: Sliding) -> None:
        self.sliding = sliding

    def infer(self, x: Value) -> Sequence[Value]:
        shape = self.sliding.output_shape(x.shape, x.shape[-1])
        return x.like(shape), x.like(shape, Kind.OFFSET)


class AveragePool(Op):
    def __init__(self, sliding: Sliding, counts_padding: bool) -> None:
        self.sliding = sliding
        self.counts_padding = counts_padding

    def infer(self, x: Value) -> Sequence[Value]:
        return [x.like(self.sliding.output_shape(x.shape, x.shape[-1]))]


class Enlarge(Op):
    """By a whole factor along each axis but the last: it repeats, or else interpolates."""

    def __init__(self, factors: tuple[int, ...], repeats: bool) -> None:
        self.factors = factors
        self.repeats = repeats

    def infer(self, x: Value) -> Sequence[Value]:
        sizes = (size and size * factor for size, factor in zip(x.shape, self.factors, strict=False))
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
