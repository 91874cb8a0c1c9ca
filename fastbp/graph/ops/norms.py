"""Ops that standardise."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastbp.graph.values import Kind, Op, Value


@dataclass(frozen=True)
class NormaliseBatch(Op):
    """(x, γ, β, running mean, running variance) → y, and its by-products.

    Those are the centre, scale and shift that give y; 1 / √(variance + ε); and the next running mean and variance.
    """

    eps: float
    momentum: float
    uses_batch: bool = True  # or else the running statistics

    def infer(self, x: Value, gamma: Value, *_: Value) -> Sequence[Value]:
        affine = gamma.like(), gamma.like(), gamma.like()
        return x.like(), *affine, gamma.like(kind=Kind.WIDE), gamma.like(), gamma.like()


class ScaleAndShift(Op):
    """(x, centre, scale, shift) → (x − centre)·scale + shift"""


class NormaliseBatchGradient(Op):
    """(δ, x, centre, scale, 1 / √(variance + ε)) → (∂x, ∂γ, ∂β)"""

    def __init__(self, uses_batch: bool) -> None:
        self.uses_batch = uses_batch

    def infer(self, delta: Value, x: Value, centre: Value, *_: Value) -> Sequence[Value]:
        return x.like(), centre.like(), centre.like()


class NormaliseRows(Op):
    """(x, γ, β) → (x̂·γ + β, x̂, 1 / √(variance + ε) of each row), along the last axis."""

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def infer(self, x: Value, *_: Value) -> Sequence[Value]:
        return x.like(), x.like(), x.like(x.shape[:-1])


class NormaliseRowsGradient(Op):
    """(δ, x̂, 1 / √(variance + ε), γ) → (∂x, ∂γ, ∂β)"""

    def infer(self, delta: Value, unit: Value, rescales: Value, gamma: Value) -> Sequence[Value]:
        return delta.like(), gamma.like(), gamma.like()


@dataclass(frozen=True)
class NormaliseGroups(Op):
    """(x, γ, β) → (y, each channel's centre and 1 / √(variance + ε) in each sample), over each group of channels."""

    groups: int
    eps: float

    def infer(self, x: Value, *_: Value) -> Sequence[Value]:
        return x.like(), x.like(x.shape[-1:]), x.like(x.shape[-1:], Kind.WIDE)


class NormaliseGroupsGradient(Op):
    """(δ, x, γ, centre, 1 / √(variance + ε)) → (∂x, each sample's share of ∂γ, and of ∂β)"""

    def __init__(self, groups: int) -> None:
        self.groups = groups

    def infer(self, delta: Value, x: Value, gamma: Value, centre: Value, rescale: Value) -> Sequence[Value]:
        return x.like(), centre.like(), centre.like()


class ToProbabilities(Op):
    """Softmax, along the last axis."""

    def infer(self, z: Value) -> Sequence[Value]:
        return [z.like()]


class ToProbabilitiesGradient(Op):
    """(δ, the probabilities) → ∂z"""

    def infer(self, delta: Value, probabilities: Value) -> Sequence[Value]:
        return [delta.like()]


class ToLogProbabilities(Op):
    """The logarithm of softmax, along the last axis."""

    def infer(self, z: Value) -> Sequence[Value]:
        return [z.like()]


class ToLogProbabilitiesGradient(Op):
    """(δ, the logarithms) → ∂z"""

    def infer(self, delta: Value, logarithms: Value) -> Sequence[Value]:
        return [delta.like()]
