"""Element-wise activations, and softmax. Most often an activation runs inside the kernels of its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastbp.graph.ops.elementwise import Activate
from fastbp.graph.ops.norms import ToLogProbabilities, ToProbabilities
from fastbp.graph.symbolic import Builder, Symbolic, emit, real
from fastbp.graph.values import Value
from fastbp.kernels import activations
from fastbp.kernels.activations import Nonlinearity
from fastbp.layers.base import Layer, OwnLayer, Scope, Weight, check_channels, known_channels
from fastbp.support.checks import one_of, real_number, whole_number


class ElementwiseLayer(Layer):
    """a = f(z), of any shape."""

    needs_batch = False

    @classmethod
    def is_base(cls) -> bool:
        return cls is ElementwiseLayer

    def nonlinearity(self) -> Nonlinearity:
        raise NotImplementedError

    def apply(self, z: Symbolic, scope: Scope) -> Symbolic:
        return self.on(z)

    def on(self, z: Symbolic) -> Symbolic:
        name = type(self).__name__ if type(self) in BY_NAME.values() else ""
        return emit(Activate(self.nonlinearity(), name, self.settings()), z)


@dataclass(frozen=True)
class ReLU(ElementwiseLayer):
    """max(z, 0)"""

    def nonlinearity(self) -> Nonlinearity:
        return activations.relu()


@dataclass(frozen=True)
class LeakyReLU(ElementwiseLayer):
    """z if z > 0, else negative_slope·z"""

    negative_slope: float = 0.01

    def __post_init__(self) -> None:
        self._settle(negative_slope=real_number(self.negative_slope, "negative_slope"))

    def nonlinearity(self) -> Nonlinearity:
        return activations.leaky_relu(self.negative_slope >= 0).given(self.negative_slope)


@dataclass(frozen=True)
class Sigmoid(ElementwiseLayer):
    """σ(z) = 1 / (1 + exp(−z))"""

    def nonlinearity(self) -> Nonlinearity:
        return activations.sigmoid()


@dataclass(frozen=True)
class Tanh(ElementwiseLayer):
    """tanh z"""

    def nonlinearity(self) -> Nonlinearity:
        return activations.tanh()


@dataclass(frozen=True)
class GELU(ElementwiseLayer):
    """z·Φ(z), with Φ the normal distribution function or its "tanh" approximation."""

    approximate: str = "none"

    def __post_init__(self) -> None:
        one_of(self.approximate, "approximate", ("none", "tanh"))

    def nonlinearity(self) -> Nonlinearity:
        return activations.gelu(self.approximate)


@dataclass(frozen=True)
class SiLU(ElementwiseLayer):
    """z·σ(z)"""

    def nonlinearity(self) -> Nonlinearity:
        return activations.silu()


@dataclass(frozen=True)
class ELU(ElementwiseLayer):
    """z if z > 0, else alpha·(exp z − 1)"""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        self._settle(alpha=real_number(self.alpha, "alpha", least=0))

    def nonlinearity(self) -> Nonlinearity:
        return activations.elu().given(self.alpha)


@dataclass(frozen=True)
class Softplus(ElementwiseLayer):
    """log(1 + exp(beta·z)) / beta, or z where beta·z is over the threshold"""

    beta: float = 1.0
    threshold: float = 20.0

    def __post_init__(self) -> None:
        self._settle(beta=real_number(self.beta, "beta", 0, strict="least"))
        self._settle(threshold=real_number(self.threshold, "threshold"))

    def nonlinearity(self) -> Nonlinearity:
        return activations.softplus().given(self.beta, self.threshold)


@dataclass(frozen=True)
class Hardtanh(ElementwiseLayer):
    """z, clipped to lie from min_val to max_val"""

    min_val: float = -1.0
    max_val: float = 1.0

    def __post_init__(self) -> None:
        self._settle(min_val=real_number(self.min_val, "min_val"))
        self._settle(max_val=real_number(self.max_val, "max_val", self.min_val, strict="least"))

    def nonlinearity(self) -> Nonlinearity:
        return activations.hardtanh().given(self.min_val, self.max_val)


@dataclass(frozen=True)
class ReLU6(ElementwiseLayer):
    """min(max(z, 0), 6)"""

    def nonlinearity(self) -> Nonlinearity:
        return activations.hardtanh().given(0.0, 6.0)


@dataclass(frozen=True)
class Hardsigmoid(ElementwiseLayer):
    """ReLU6(z + 3) / 6"""

    def nonlinearity(self) -> Nonlinearity:
        return activations.hardsigmoid()


@dataclass(frozen=True)
class Hardswish(ElementwiseLayer):
    """z·ReLU6(z + 3) / 6"""

    def nonlinearity(self) -> Nonlinearity:
        return activations.hardswish()


@dataclass(frozen=True)
class Mish(ElementwiseLayer):
    """z·tanh(log(1 + exp z))"""

    def nonlinearity(self) -> Nonlinearity:
        return activations.mish()


@dataclass(frozen=True)
class SELU(ElementwiseLayer):
    """1.0507·ELU(z), with an alpha of 1.6733"""

    def nonlinearity(self) -> Nonlinearity:
        return activations.selu()


@dataclass(frozen=True)
class PReLU(Layer):
    """(…, C): z if z > 0, else weight·z. `num_parameters` is 1, or C for a slope each. All start at `init`."""

    num_parameters: int = 1
    init: float = 0.25

    def __post_init__(self) -> None:
        self._settle(num_parameters=whole_number(self.num_parameters, "num_parameters"))
        self._settle(init=real_number(self.init, "init"))

    def apply(self, z: Symbolic, scope: Scope) -> Symbolic:
        check_channels(z)
        if self.num_parameters > 1 and known_channels(z) != self.num_parameters:
            raise ValueError(f"num_parameters must be 1 or the {z.shape[-1]} channels, got {self.num_parameters}")
        slopes = scope.weight("weight", Weight.filled((self.num_parameters,), self.init))
        return np.where(z > 0, z, z * slopes)  # type: ignore[return-value]


@dataclass(frozen=True)
class Activation(OwnLayer, ElementwiseLayer):
    """Your own activation: f(z) as a NumPy expression, which is compiled. Its derivative f′(z) may be left out.

    They may use arithmetic, comparisons, `np.where` and NumPy's common element-wise functions.
    """

    name: str = field()
    function: Callable[[Any], Any] = field(repr=False)
    derivative: Callable[[Any], Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        try:
            with Builder() as builder:
                self.on(builder.wrap(Value((2,))))
        except (TypeError, AttributeError, ValueError) as error:
            raise ValueError(f"activation {self.name!r} cannot be compiled: {error}") from error

    def nonlinearity(self) -> Nonlinearity:
        assert self.derivative
        return Nonlinearity.from_input(self.function, self.derivative)

    def on(self, z: Symbolic) -> Symbolic:
        if self.derivative:
            return emit(Activate(self.nonlinearity(), "", {}), z)
        a = real(self.function(z))
        if (a.shape, a.value.is_batch) != (z.shape, z.value.is_batch):
            raise ValueError(f"its function must keep the shape, but turns {z.value} into {a.value}")
        return a


BY_NAME = {kind.__name__.lower(): kind for kind in ElementwiseLayer.__subclasses__() if kind is not Activation}


@dataclass(frozen=True)
class Softmax(Layer):
    """exp z / Σ exp z, along the last axis."""

    needs_batch = False

    def apply(self, z: Symbolic, scope: Scope) -> Symbolic:
        check_channels(z)
        return emit(ToProbabilities(), z)


@dataclass(frozen=True)
class LogSoftmax(Layer):
    """z − log Σ exp z, along the last axis."""

    needs_batch = False

    def apply(self, z: Symbolic, scope: Scope) -> Symbolic:
        check_channels(z)
        return emit(ToLogProbabilities(), z)
