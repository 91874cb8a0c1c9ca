"""Dense and convolutional layers."""

import math
import operator
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from fastbp.graph.geometry import Padding, Sizes, Sliding, check_groups
from fastbp.graph.ops.linear import Convolve, ConvolveTransposed, Linear, MatMul
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Shape
from fastbp.layers.base import Layer, Scope, Weight, known_channels
from fastbp.support.checks import per_axis, strict_flag, whole_number


def _product(op: Linear, x: Symbolic, scope: Scope, shape: Shape, biases: int) -> Symbolic:
    """φ(x)·F + b, with F of this shape. There may be no `biases`."""
    fan_in = math.prod(shape[:-1])
    weight = scope.weight("weight", Weight.uniform(shape, fan_in))
    bias = [scope.weight("bias", Weight.uniform((biases,), fan_in))] if biases else []
    return emit(op, x, weight, *bias)


@dataclass(frozen=True)
class Dense(Layer):
    """(…, in) → (…, units): z = a·W + b, with W of (in, units)."""

    units: int
    bias: bool = True

    def __post_init__(self) -> None:
        self._settle(units=whole_number(self.units, "units"), bias=strict_flag(self.bias, "bias"))

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return _product(MatMul(), x, scope, (known_channels(x), self.units), self.units * self.bias)


@dataclass(frozen=True)
class _Convolution(Layer):
    filters: int
    kernel_size: Sizes
    _: KW_ONLY
    stride: Sizes = 1
    padding: Padding = 0
    dilation: Sizes = 1
    groups: int = 1
    bias: bool = True

    axes: ClassVar[int] = 2

    def __post_init__(self) -> None:
        self._settle(filters=whole_number(self.filters, "filters"), groups=whole_number(self.groups, "groups"))
        self._settle(bias=strict_flag(self.bias, "bias"))
        self.sliding()

    def sliding(self) -> Sliding:
        return Sliding.of(self.axes, self.kernel_size, self.stride, self.padding, self.dilation)

    def _channels(self, x: Symbolic) -> int:
        self.sliding().check_rank(x.value.shape)
        check_groups(known_channels(x), self.filters, self.groups)
        return known_channels(x)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        op = Convolve(self.sliding(), self.groups)
        shape = *op.sliding.kernel, self._channels(x) // self.groups, self.filters
        return _product(op, x, scope, shape, self.filters * self.bias)


class Conv2d(_Convolution):
    """(H, W, in) → (OH, OW, filters): Y = φ(x)·F + b, with F of (kh, kw, in / groups, filters)."""


class Conv1d(_Convolution):
    """(L, in) → (OL, filters), with a weight of (k, in / groups, filters)."""

    axes = 1


@dataclass(frozen=True, kw_only=True)
class ConvTranspose2d(_Convolution):
    """(H, W, in) → (OH, OW, filters): a convolution's input gradient, run forward.

    The weight is (kh, kw, filters / groups, in). With padding="same", the output is the input times the stride.
    """

    output_padding: Sizes = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        sliding = self.sliding()
        if any(map(operator.ge, self._extras(), map(max, sliding.stride, sliding.dilation))):
            raise ValueError(f"output_padding must be less than the stride or the dilation, got {self.output_padding}")

    def _extras(self) -> tuple[int, ...]:
        return per_axis(self.output_padding, "output_padding", 2, least=0)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        op = ConvolveTransposed(self.sliding(), self.groups, self._extras())
        shape = *op.sliding.kernel, self.filters // self.groups, self._channels(x)
        return _product(op, x, scope, shape, self.filters * self.bias)
