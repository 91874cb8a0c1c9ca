"""Random ops. `modes.py` drops them in inference, and in training gives each its own stream of the random state."""

from collections.abc import Sequence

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
