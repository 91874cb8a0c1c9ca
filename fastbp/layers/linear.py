"""Dense and convolutional layers."""

import operator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar

from fastbp.graph.geometry import Padding, Sizes, Sliding, check_groups, check_rank
from fastbp.graph.ops.linear import Convolve, ConvolveTransposed, Linear, MatMul
from fastbp.graph.ops.windows import Extend
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Shape
from fastbp.layers.base import Layer, Scope, known_channels
from fastbp.layers.initial_weights import Init, check_init, weight_and_bias
from fastbp.support.checks import one_of, per_axis, strict_flag, whole_number
from fastbp.support.components import Describer

NUMPYS_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@dataclass(frozen=True)
class _Product(Layer):
    init: Init = field(default=None, kw_only=True, repr=False, compare=False)

    def saved_settings(self, describer: Describer) -> dict[str, Any]:
        """A file holds the weights, so a user's function that made them need not be passed to `load`."""
        plain = self if self.init is None or isinstance(self.init, str) else replace(self, init=None)
        return Layer.saved_settings(plain, describer)

    def _product(self, op: Linear, x: Symbolic, scope: Scope, shape: Shape, biases: int) -> Symbolic:
        """φ(x)·F + b, with F of this shape. There may be no `biases`."""
        weight, bias = weight_and_bias(self.init, shape, biases)
        return emit(op, x, scope.weight("weight", weight), *([scope.weight("bias", bias)] if biases else []))


@dataclass(frozen=True)
class Dense(_Product):
    """(…, in) → (…, units): z = a·W + b, with W of (in, units), and no b unless `bias`.

    `init` is "he", "glorot", "orthogonal", "zeros" or a function `(shape, rng)` that gives W; b then starts as zeros.
    By default, both start as in PyTorch.
    """

    units: int
    bias: bool = True

    def __post_init__(self) -> None:
        self._settle(units=whole_number(self.units, "units"), bias=strict_flag(self.bias, "bias"))
        check_init(self.init)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return self._product(MatMul(), x, scope, (known_channels(x), self.units), self.units * self.bias)


@dataclass(frozen=True)
class _Sliding(_Product):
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
        check_init(self.init)
        self.sliding()

    def sliding(self) -> Sliding:
        return Sliding.of(self.axes, self.kernel_size, self.stride, self.padding, self.dilation)

    def _channels(self, x: Symbolic) -> int:
        check_rank(x.value.shape, self.axes)
        check_groups(known_channels(x), self.filters, self.groups)
        return known_channels(x)


@dataclass(frozen=True, kw_only=True)
class _Convolution(_Sliding):
    padding_mode: str = "zeros"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(self.padding_mode, "padding_mode", ("zeros", *NUMPYS_MODES))

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        sliding = self.sliding()
        shape = *sliding.kernel, self._channels(x) // self.groups, self.filters
        if self.padding_mode != "zeros":
            x = emit(Extend(tuple(sliding.paddings(x.value.shape)), NUMPYS_MODES[self.padding_mode]), x)
            sliding = replace(sliding, padding=((0, 0),) * self.axes)
        return self._product(Convolve(sliding, self.groups), x, scope, shape, self.filters * self.bias)


class Conv2d(_Convolution):
    """(H, W, in) → (OH, OW, filters): Y = φ(x)·F + b, with F of (kh, kw, in / groups, filters).

    `kernel_size`, `stride`, `padding` and `dilation` are one number, or one for each axis. `padding` may also be
    "valid", "same", "causal" or a (before, after) pair for each axis. It is filled as `padding_mode` says: "zeros",
    "reflect", "replicate" or "circular". Each of `groups` sees only its own channels.
    `bias` and `init` are as in `Dense`.
    """


class Conv1d(_Convolution):
    """(L, in) → (OL, filters), with a weight of (k, in / groups, filters). Its arguments are those of `Conv2d`.

    With padding="causal", no output depends on a later input.
    """

    axes = 1


class Conv3d(_Convolution):
    """(D, H, W, in) → (OD, OH, OW, filters), with a weight of (kd, kh, kw, in / groups, filters). See `Conv2d`."""

    axes = 3


@dataclass(frozen=True, kw_only=True)
class _TransposedConvolution(_Sliding):
    output_padding: Sizes = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        sliding = self.sliding()
        if any(map(operator.ge, self._extras(), map(max, sliding.stride, sliding.dilation, strict=True), strict=True)):
            raise ValueError(f"output_padding must be less than the stride or the dilation, got {self.output_padding}")
        if self.padding == "causal":
            raise ValueError('a transposed convolution has no padding="causal": give a (before, after) pair')

    def _extras(self) -> tuple[int, ...]:
        return per_axis(self.output_padding, "output_padding", self.axes, least=0)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        op = ConvolveTransposed(self.sliding(), self.groups, self._extras())
        shape = *op.sliding.kernel, self.filters // self.groups, self._channels(x)
        return self._product(op, x, scope, shape, self.filters * self.bias)


class ConvTranspose2d(_TransposedConvolution):
    """(H, W, in) → (OH, OW, filters): the input gradient of a `Conv2d` with these arguments, run forward.

    The weight is (kh, kw, filters / groups, in). With padding="same", the output is the input times the stride.
    `output_padding` adds cells after each axis.
    """


class ConvTranspose1d(_TransposedConvolution):
    """(L, in) → (OL, filters), with a weight of (k, filters / groups, in). See `ConvTranspose2d`."""

    axes = 1


class ConvTranspose3d(_TransposedConvolution):
    """(D, H, W, in) → (OD, OH, OW, filters), with a weight of (*kernel, filters / groups, in). See the 2-D one."""

    axes = 3
