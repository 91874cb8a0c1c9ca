"""Element-wise activations, and softmax. Most often an activation runs inside the kernels of its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fastbp.graph.ops.elementwise import Activate
from fastbp.graph.ops.norms import ToProbabilities
from fastbp.graph.symbolic import Builder, Symbolic, emit, real
from fastbp.graph.values import Value
from fastbp.kernels import activations
from fastbp.kernels.activations import Nonlinearity
from fastbp.layers.base import Layer, OwnLayer, Scope, check_channels
from fastbp.support.checks import one_of, real_number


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


BY_NAME = {kind.__name__.lower(): kind for kind in (ReLU, LeakyReLU, Sigmoid, Tanh, GELU, SiLU, ELU, Softplus)}


@dataclass(frozen=True)
class Softmax(Layer):
    """exp z / Σ exp z, along the last axis."""

    needs_batch = False

    def apply(self, z: Symbolic, scope: Scope) -> Symbolic:
        check_channels(z)
        return emit(ToProbabilities(), z)
