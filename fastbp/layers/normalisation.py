"""Layers that scale and shift their input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastbp.graph.ops.norms import NormaliseBatch, NormaliseRows
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.layers.base import Layer, Scope, Weight, known_channels
from fastbp.support.checks import flag, per_channel, real_number, real_numbers


def _gamma_and_beta(scope: Scope, channels: int, are_learned: bool) -> list[Any]:
    if not are_learned:
        return [np.ones(channels), np.zeros(channels)]
    return [scope.weight("weight", Weight.filled((channels,), 1)), scope.weight("bias", Weight.filled((channels,), 0))]


class _Norm(Layer):
    """A layer whose first setting is ε, where PyTorch's has the number of channels."""

    @classmethod
    def _refuse_slips(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        super()._refuse_slips(arguments, keywords)
        eps = arguments[0] if arguments else keywords.get("eps", 0)
        if real_number(eps, "eps", 0) >= 1:
            raise ValueError(f"eps must be less than 1, got {eps!r}. Input sizes are inferred: write {cls.__name__}()")


@dataclass(frozen=True)
class BatchNorm(_Norm):
    """(…, C): each channel standardised over the batch and all other axes, then scaled and shifted.

    The running statistics stand in for the batch's in inference, while the layer is frozen, and for a single row.
    """

    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True

    uses_batch: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._settle(eps=real_number(self.eps, "eps", 0), momentum=real_number(self.momentum, "momentum", 0, 1))
        flag(self.affine, "affine")

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        channels = known_channels(x)
        gamma, beta = _gamma_and_beta(scope, channels, self.affine)
        mean = scope.weight("running_mean", Weight.filled((channels,), 0, is_learned=False))
        variance = scope.weight("running_var", Weight.filled((channels,), 1, is_learned=False))
        return emit(NormaliseBatch(self.eps, self.momentum, self.uses_batch), x, gamma, beta, mean, variance)


@dataclass(frozen=True)
class LayerNorm(_Norm):
    """(…, C): each row standardised along the last axis, then scaled and shifted."""

    eps: float = 1e-5
    elementwise_affine: bool = True

    def __post_init__(self) -> None:
        self._settle(eps=real_number(self.eps, "eps", 0))
        flag(self.elementwise_affine, "elementwise_affine")

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return emit(NormaliseRows(self.eps), x, *_gamma_and_beta(scope, known_channels(x), self.elementwise_affine))


@dataclass(frozen=True)
class Rescale(Layer):
    """x·scale + offset, each one number or one for each channel, so that images can stay uint8."""

    scale: float | Sequence[float]
    offset: float | Sequence[float] = 0.0

    def __post_init__(self) -> None:
        self._settle(scale=real_numbers(self.scale, "scale"), offset=real_numbers(self.offset, "offset"))

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        for name, numbers in self.settings().items():
            if np.ndim(numbers):
                per_channel(numbers, name, known_channels(x))
        return x * self.scale + self.offset
