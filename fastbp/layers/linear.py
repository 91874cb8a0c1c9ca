"""Dense and convolutional layers."""

import math
import operator
from dataclasses import dataclass
from typing import ClassVar

from fastbp.checks import flag, per_axis, whole_number
from fastbp.geometry import Convolution, Padding, Sizes, Sliding
from fastbp.kernels.im2row import Axis, Window
from fastbp.layers.base import Layer, Parameter, Shape, Site, Traced
from fastbp.passes import convolution, sparse
from fastbp.passes.elementwise import Epilogue, fold_norm
from fastbp.passes.reductions import bias_gradient
from fastbp.runtime.symbols import Reference, Tensor


class _Linear(Layer):
    """z = φ(x)·F + b"""

    applies_activation = applies_gate = absorbs_norm = True
    bias: bool

    def geometry(self, shape: Shape) -> Convolution:
        raise NotImplementedError

    def weight_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        weight_shape = self.weight_shape(shape)
        fan_in = math.prod(weight_shape[:-1])
        bias = {"bias": Parameter.uniform(self.output_shape(shape)[-1:], fan_in)} if self.bias else {}
        return {"weight": Parameter.uniform(weight_shape, fan_in), **bias}

    def forward(self, site: Site, x: Tensor) -> Traced:
        plan, conv = site.plan, self.geometry(x.shape)
        w, bias = site.weight("weight"), site.weight("bias") if self.bias else None
        if site.norm:
            w, bias = fold_norm(plan, w, bias, site.norm, self.weight_shape(x.shape))

        def backward(delta: Tensor, gate: Epilogue | None) -> Tensor:
            if db := site.gradient("bias"):
                bias_gradient(plan, delta, db)
            if not isinstance(x, sparse.SparseBatch):
                return convolution.backward(plan, conv, delta, w, gate, x, site.gradient("weight"))
            if dw := site.gradient("weight"):
                sparse.weight_gradient(plan, x, delta, dw)
            return x

        epilogue = Epilogue(bias, site.activation)
        if isinstance(x, sparse.SparseBatch):
            return Traced(sparse.forward(plan, x, w, conv.filters, epilogue), backward)
        return Traced(convolution.forward(plan, conv, x, w, epilogue), backward)


@dataclass(frozen=True)
class Dense(_Linear):
    """(…, in) → (…, units): z = a·W + b, with W of (in, units)."""

    units: int
    bias: bool = True

    def __post_init__(self) -> None:
        self._settle(units=whole_number(self.units, "units"), bias=flag(self.bias, "bias"))

    def geometry(self, shape: Shape) -> Convolution:
        return Convolution.dense(shape, self.units)

    def weight_shape(self, shape: Shape) -> Shape:
        return shape[-1], self.units

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        return *shape[:-1], self.units


@dataclass(frozen=True)
class _Convolution(_Linear):
    filters: int
    kernel_size: Sizes
    stride: Sizes = 1
    padding: Padding = 0
    dilation: Sizes = 1
    groups: int = 1
    bias: bool = True

    axes: ClassVar[int] = 2

    def __post_init__(self) -> None:
        self._settle(filters=whole_number(self.filters, "filters"), groups=whole_number(self.groups, "groups"))
        self._settle(bias=flag(self.bias, "bias"))
        self._settle(_sliding=Sliding.of(self.axes, self.kernel_size, self.stride, self.padding, self.dilation))

    @property
    def sliding(self) -> Sliding:
        return vars(self)["_sliding"]

    def geometry(self, shape: Shape) -> Convolution:
        return Convolution(self.sliding.window(shape), self.filters, self.groups)

    def weight_shape(self, shape: Shape) -> Shape:
        return *self.sliding.kernel, self.geometry(shape).window.channels // self.groups, self.geometry(shape).filters

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        return self.geometry(shape).output_shape[-len(shape) :]


class Conv2d(_Convolution):
    """(H, W, in) → (OH, OW, filters): Y = φ(x)·F + b, with F of (kh, kw, in / groups, filters)."""


class Conv1d(_Convolution):
    """(L, in) → (OL, filters), with a weight of (k, in / groups, filters)."""

    axes = 1


@dataclass(frozen=True)
class ConvTranspose2d(_Convolution):
    """(H, W, in) → (OH, OW, filters): a convolution's input gradient, run forward.

    The weight is (kh, kw, filters / groups, in). With padding="same", the output is the input times the stride.
    """

    output_padding: Sizes = 0

    absorbs_norm = False

    def __post_init__(self) -> None:
        super().__post_init__()
        extras = per_axis(self.output_padding, "output_padding", 2, least=0)
        if any(map(operator.ge, extras, map(max, self.sliding.stride, self.sliding.dilation))):
            raise ValueError(f"output_padding must be less than the stride or the dilation, got {self.output_padding}")

    def geometry(self, shape: Shape) -> Convolution:
        """The convolution from this layer's output to its input."""
        if len(shape) != 3:
            raise ValueError(f"expected samples of shape (height, width, channels), got {shape}")
        sliding, axes = self.sliding, []
        for axis, extra in enumerate(per_axis(self.output_padding, "output_padding", 2, least=0)):
            size = shape[axis] * sliding.stride[axis]
            before, after = sliding.pair(axis, size)
            if sliding.padding is not None:
                size += sliding.span(axis) - sliding.stride[axis] - before - after
            if size + extra < 1:
                raise ValueError(f"padding {before, after} leaves no output along axis {axis} of samples {shape}")
            sizes = sliding.kernel[axis], sliding.stride[axis], sliding.dilation[axis]
            axes.append(Axis(size + extra, shape[axis], *sizes, before))
        return Convolution(Window(axes[0], axes[1], self.filters), shape[-1], self.groups)

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        return self.geometry(shape).input_shape

    def forward(self, site: Site, x: Tensor) -> Traced:
        return transposed(site, x, self.geometry(x.shape), site.weight("weight"), site.gradient("weight"), self.bias)


def transposed(site: Site, x: Tensor, conv: Convolution, w: Reference, dw: Reference | None, bias: bool) -> Traced:
    """A layer whose forward is this convolution's input gradient, and the other way round."""

    def backward(delta: Tensor, gate: Epilogue | None) -> Tensor:
        if db := site.gradient("bias"):
            bias_gradient(site.plan, delta, db)
        convolution.backward(site.plan, conv, x, w, None, delta, dw)
        return convolution.forward(site.plan, conv, delta, w, gate) if gate else delta

    epilogue = Epilogue(site.weight("bias") if bias else None, site.activation)
    return Traced(convolution.backward(site.plan, conv, x, w, epilogue, x, None), backward)
