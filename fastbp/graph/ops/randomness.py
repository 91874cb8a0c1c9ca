"""Random ops. `modes.py` drops them in inference, and in training gives each its own stream of the random state."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastbp.graph.values import Kind, Op, Value


class Drop(Op):
    """x → x / (1 − p), or 0 with probability p. Once it has a stream, the random state is its second input."""

    def __init__(self, p: float, stream: int = 0) -> None:
        self.p = p
        self.stream = stream

    def infer(self, x: Value, *_: Value) -> Sequence[Value]:
        return [x.like()]


class NoiseLike(Op):
    title = "noise_like"

    def infer(self, x: Value) -> Sequence[Value]:
        return [x.like(kind=Kind.REAL)]


class Noise(Op):
    """The random state → standard normal numbers, in the shape of `like`."""

    def __init__(self, like: Value, stream: int) -> None:
        self.like = like
        self.stream = stream

    def infer(self, state: Value) -> Sequence[Value]:
        return [self.like.like()]


class DropTogether(Op):
    """As `Drop`, with one draw for all the elements along these axes."""

    def __init__(self, p: float, axes: tuple[int, ...]) -> None:
        self.p = p
        self.axes = axes

    def infer(self, x: Value) -> Sequence[Value]:
        return [x.like()]


@dataclass(frozen=True)
class Jitter(Op):
    """Reverses half of the samples along an axis, if it `flips`, or shifts each by up to `reach` cells, with zeros.

    Once it has a stream, the random state is its second input. Its adjoint shifts the other way.
    """

    axis: int
    flips: bool = False
    reach: int = 0
    stream: int = 0
    is_adjoint: bool = False

    def infer(self, x: Value, *_: Value) -> Sequence[Value]:
        return [x.like()]
