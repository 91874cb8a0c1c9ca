"""Layers that scale and shift their input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastbp.graph.ops.elementwise import Apply
from fastbp.graph.ops.norms import NormaliseBatch, NormaliseGroups, NormaliseRows
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.layers.base import Layer, Scope, Weight, check_positions, known_channels
from fastbp.support.checks import flag, per_channel, real_number, real_numbers, whole_number


def _gamma_and_beta(scope: Scope, channels: int, are_learned: bool) -> list[Any]:
    if not are_learned:
        return [np.ones(channels), np.zeros(channels)]
    return [scope.weight("weight", Weight.filled((channels,), 1)), scope.weight("bias", Weight.filled((channels,), 0))]


class _Norm(Layer):
    """A layer that has ε where PyTorch's has the number of channels."""

    eps_position: ClassVar[int] = 0

    @classmethod
    def _refuse_slips(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        super()._refuse_slips(arguments, keywords)
        before, rest = arguments[: cls.eps_position], arguments[cls.eps_position :]
        eps = rest[0] if rest else keywords.get("eps")
        if eps is not None and real_number(eps, "eps", 0) >= 1:
            call = f"{cls.__name__}({', '.join(map(repr, before))})"
            raise ValueError(f"eps must be less than 1, got {eps!r}. Input sizes are inferred: write {call}")


@dataclass(frozen=True)
class BatchNorm(_Norm):
    """(…, C): each channel standardised over the batch and all other axes, then scaled and shifted.

    The running statistics stand in for the batch's in inference, while the layer is frozen, and for a single row.

    `eps` is added to the variance. Each batch counts `momentum` in the running statistics. Unless `affine`, there is no
    weight and bias of (C,).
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
    """(…, C): each row standardised along the last axis, then scaled and shifted.

    `eps` is added to the variance. Unless `elementwise_affine`, there is no weight and bias of (C,).
    """

    eps: float = 1e-5
    elementwise_affine: bool = True

    def __post_init__(self) -> None:
        self._settle(eps=real_number(self.eps, "eps", 0))
        flag(self.elementwise_affine, "elementwise_affine")

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return emit(NormaliseRows(self.eps), x, *_gamma_and_beta(scope, known_channels(x), self.elementwise_affine))


@dataclass(frozen=True)
class RMSNorm(_Norm):
    """(…, C): each row divided by √(its mean square + eps), then scaled by a weight of (C,) if `elementwise_affine`.

    By default, eps is the machine epsilon of the network's float type.
    """

    eps: float | None = None
    elementwise_affine: bool = True

    def __post_init__(self) -> None:
        self._settle(eps=self.eps if self.eps is None else real_number(self.eps, "eps", 0))
        flag(self.elementwise_affine, "elementwise_affine")

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        channels = known_channels(x)
        eps = emit(Apply("epsilon"), 1) if self.eps is None else self.eps
        y = x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps))
        return y * scope.weight("weight", Weight.filled((channels,), 1)) if self.elementwise_affine else y


@dataclass(frozen=True)
class GroupNorm(_Norm):
    """(…, C): in each sample, each of `num_groups` runs of channels standardised over all its positions.

    If it is `affine`, each channel is then scaled and shifted, by a weight and a bias of (C,).
    """

    num_groups: int
    eps: float = 1e-5
    affine: bool = True

    eps_position = 1

    def __post_init__(self) -> None:
        self._settle(num_groups=whole_number(self.num_groups, "num_groups"), eps=real_number(self.eps, "eps", 0))
        flag(self.affine, "affine")

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        if (channels := known_channels(x)) % self.num_groups:
            raise ValueError(f"expected channels that divide into {self.num_groups} groups, got {channels}")
        return emit(NormaliseGroups(self.num_groups, self.eps), x, *_gamma_and_beta(scope, channels, self.affine))


@dataclass(frozen=True)
class InstanceNorm(_Norm):
    """(…, C): each channel of each sample standardised over its positions. If `affine`, then scaled and shifted."""

    eps: float = 1e-5
    affine: bool = False

    def __post_init__(self) -> None:
        self._settle(eps=real_number(self.eps, "eps", 0))
        flag(self.affine, "affine")

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        check_positions(x)
        channels = known_channels(x)
        return emit(NormaliseGroups(channels, self.eps), x, *_gamma_and_beta(scope, channels, self.affine))


@dataclass(frozen=True)
class Scale(Layer):
    """(…, C): x times a learned weight of (C,), which starts at `initial`: one number, or one for each channel."""

    initial: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        self._settle(initial=real_numbers(self.initial, "initial"))

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        channels = known_channels(x)
        return x * scope.weight("weight", Weight.filled((channels,), per_channel(self.initial, "initial", channels)))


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
