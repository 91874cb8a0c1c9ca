"""Products with weights: (x, w) or (x, w, bias) → φ(x)·F + bias."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from fastbp.graph.geometry import Convolution, Sliding
from fastbp.graph.values import Kind, Op, Shape, Value
from fastbp.kernels.activations import Elementwise


class Linear(Op):
    @property
    def is_adjoint(self) -> bool:
        """Whether it is the input gradient of its `geometry`, run forward."""
        return False

    def geometry(self, x: Shape, w: Shape) -> Convolution:
        raise NotImplementedError


@dataclass(frozen=True)
class MatMul(Linear):
    """(…, in) → (…, out), with w of (in, out) or, if it `is_transposed`, of (out, in)."""

    is_transposed: bool = False

    @property
    def is_adjoint(self) -> bool:
        return self.is_transposed

    def geometry(self, x: Shape, w: Shape) -> Convolution:
        return Convolution.dense((*x[:-1], w[0]), w[1])

    def infer(self, x: Value, w: Value, bias: Value | None = None) -> Sequence[Value]:
        if not x.is_batch or w.is_batch or len(w.shape) != 2 or {x.kind, w.kind} != {Kind.REAL}:
            raise ValueError("one side must be a batch, and the other a constant or a Parameter of one or two axes")
        inputs, outputs = w.shape[::-1] if self.is_transposed else w.shape
        if x.shape[-1:] not in ((inputs,), (None,)):
            raise ValueError(f"expected a last axis of {inputs}")
        if bias and (bias.is_batch or bias.shape != (outputs,) or bias.kind is not Kind.REAL):
            raise ValueError(f"expected a bias of shape {(outputs,)}")
        return [x.like((*x.shape[:-1], outputs))]


@dataclass(frozen=True)
class Convolve(Linear):
    """(…, in) → (…, out), with w of (*kernel, in / groups, out)."""

    sliding: Sliding
    groups: int

    def geometry(self, x: Shape, w: Shape) -> Convolution:
        return Convolution(self.sliding.window(x), w[-1], self.groups)

    def infer(self, x: Value, w: Value, bias: Value | None = None) -> Sequence[Value]:
        return [x.like(self.sliding.output_shape(x.shape, w.shape[-1]))]


@dataclass(frozen=True)
class ConvolveTransposed(Linear):
    """(…, in) → (…, out), with w of (*kernel, out / groups, in)."""

    sliding: Sliding
    groups: int
    output_padding: tuple[int, ...]

    is_adjoint: ClassVar[bool] = True

    def geometry(self, x: Shape, w: Shape) -> Convolution:
        window = self.sliding.window_onto(x, self.output_padding, w[-2] * self.groups)
        return Convolution(window, x[-1], self.groups)

    def infer(self, x: Value, w: Value, bias: Value | None = None) -> Sequence[Value]:
        return [x.like((*self.sliding.sizes_onto(x.shape, self.output_padding), w.shape[-2] * self.groups))]


class LinearGradient(Op):
    """(δ, x, w) → (∂x, ∂w), in one op, for Winograd's two passes share the spectrum of δ.

    With a `slope`, a fourth input is what the activation below saved, and ∂x goes through its Hadamard step.
    """

    def __init__(self, forward: Linear, slope: Elementwise | None = None) -> None:
        self.forward = forward
        self.slope = slope

    def infer(self, delta: Value, x: Value, w: Value) -> Sequence[Value]:
        return x.like(), w.like()


class PooledFilterGradient(Op):
    """(δ after a max-pool, the pool's winners, x, w) → ∂w of the convolution before that pool"""

    def __init__(self, forward: Linear, pool: Sliding, pooled_from: Shape) -> None:
        self.forward = forward
        self.pool = pool.window(pooled_from)


class Activated(Op):
    """An op whose first output goes through f on its way out of the registers."""

    def __init__(self, op: Op, f: Elementwise) -> None:
        self.op = op
        self.f = f
