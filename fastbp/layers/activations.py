"""Element-wise activations, and softmax. Most often an activation runs inside the kernels of its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fastbp.checks import one_of, real_number
from fastbp.kernels import activations, softmax
from fastbp.kernels.activations import Nonlinearity
from fastbp.layers.base import Layer, Site, Traced
from fastbp.passes.elementwise import Epilogue
from fastbp.runtime.symbols import Tensor


class ElementwiseLayer(Layer):
    """a = f(z), of any shape. `tracing.py` adds its calls, since they depend on the layers beside it."""

    def nonlinearity(self) -> Nonlinearity:
        raise NotImplementedError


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
        return activations.leaky_relu(self.negative_slope)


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
        return activations.elu(self.alpha)


@dataclass(frozen=True)
class Softplus(ElementwiseLayer):
    """log(1 + exp(beta·z)) / beta, or z where beta·z is over the threshold"""

    beta: float = 1.0
    threshold: float = 20.0

    def __post_init__(self) -> None:
        self._settle(beta=real_number(self.beta, "beta", 0, strict="least"))
        self._settle(threshold=real_number(self.threshold, "threshold"))

    def nonlinearity(self) -> Nonlinearity:
        return activations.softplus(self.beta, self.threshold)


@dataclass(frozen=True)
class Activation(ElementwiseLayer):
    """Your own activation: f(z) and its derivative f′(z), as NumPy expressions. They are compiled into the kernels.

    They may use arithmetic, comparisons, `np.where` and NumPy's common element-wise functions.
    """

    name: str
    function: Callable[[Any], Any] = field(repr=False)
    derivative: Callable[[Any], Any] = field(repr=False)

    saved_by_name = True

    def __post_init__(self) -> None:
        try:
            self.nonlinearity()
        except (TypeError, AttributeError) as error:
            raise ValueError(f"activation {self.name!r} cannot be compiled: {error}") from error

    def nonlinearity(self) -> Nonlinearity:
        return Nonlinearity.from_input(self.function, self.derivative)


BY_NAME = {kind.__name__.lower(): kind for kind in (ReLU, LeakyReLU, Sigmoid, Tanh, GELU, SiLU, ELU, Softplus)}


@dataclass(frozen=True)
class Softmax(Layer):
    """exp z / Σ exp z, along the last axis."""

    def forward(self, site: Site, x: Tensor) -> Traced:
        plan = site.plan
        y, block = plan.tensor(x.shape), plan.pixels(x)
        block.call(softmax.softmax, block.of(x), block.of(y), block.count, x.channels)

        def backward(delta: Tensor, gate: Epilogue | None) -> Tensor:
            dx, block = plan.tensor(x.shape), plan.pixels(x)
            block.call(softmax.softmax_backward, block.of(delta), block.of(y), block.of(dx), block.count, x.channels)
            return dx

        return Traced(y, backward)
