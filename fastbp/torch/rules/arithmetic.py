"""Element-wise operators."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastbp.graph.symbolic import Symbolic, real
from fastbp.graph.values import Kind
from fastbp.layers import activations
from fastbp.torch.held import Held, combine, require
from fastbp.torch.rules.shapes import part
from fastbp.torch.rules.table import RULES, calling, rule

EXACT_WHOLE_NUMBERS = 2**24  # that float32 can tell apart

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in ["abs", "cos", "exp", "expm1", "log", "log1p", "maximum", "minimum", "sin", "sqrt", "where"]
    },
    **{f"logical_{name}": getattr(np, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "mul": np.multiply,
    "neg": np.negative,
    "pow": np.power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "masked_fill": lambda x, mask, filler: np.where(mask, filler, x),
    "threshold": lambda x, threshold, filler: np.where(x <= threshold, filler, x),
    "_prelu_kernel": lambda x, slope: np.where(x > 0, x, x * slope),
}
COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
PLAIN_ACTIVATIONS = "relu", "sigmoid", "tanh", "silu", "mish", "hardswish", "hardsigmoid"


def _compare(function: Callable[..., Any], *operands: Any) -> Held:
    """Whole numbers are compared as floats, which is exact beside a small one."""
    has_ids = any(isinstance(x, Held) and x.tensor.value.kind is Kind.INDEX for x in operands)
    has_small_number = any(not isinstance(x, Held) and abs(x) < EXACT_WHOLE_NUMBERS for x in operands)
    require(has_small_number or not has_ids, "it computes with whole numbers")
    return combine(function, *operands)


def activate(layer: activations.ElementwiseLayer, x: Held) -> Held:
    return combine(lambda z: calling(layer)(real(z)), x)


RULES.update({name: partial(combine, function) for name, function in FUNCTIONS.items()})
RULES.update({name: partial(_compare, getattr(np, function)) for name, function in COMPARISONS.items()})
RULES.update({name: partial(activate, activations.BY_NAME[name]()) for name in PLAIN_ACTIVATIONS})


def times(x: Any, factor: float) -> Any:
    if factor == 1:
        return x
    return combine(np.multiply, x, factor) if isinstance(x, Held) else x * factor


@rule("add")
def add(x: Any, other: Any, alpha: float = 1) -> Held:
    return combine(np.add, x, times(other, alpha))


@rule("sub")
def subtract(x: Any, other: Any, alpha: float = 1) -> Held:
    return combine(np.subtract, x, times(other, alpha))


@rule("rsub")
def subtract_from(x: Held, other: Any, alpha: float = 1) -> Held:
    return subtract(other, x, alpha)


@rule("div")
def divide(x: Any, other: Any, rounding_mode: str | None = None) -> Held:
    require(rounding_mode is None, "it rounds")
    return combine(np.divide, x, other)


@rule("addcmul")
def add_product(x: Held, first: Held, second: Held, value: float = 1) -> Held:
    return add(x, combine(np.multiply, first, second), value)


@rule("clamp", "clamp_min")
def clamp(x: Held, low: Any = None, high: Any = None) -> Held:
    return combine(np.clip, x, low, high)


@rule("clamp_max")
def clamp_from_above(x: Held, high: Any) -> Held:
    return clamp(x, None, high)


@rule("leaky_relu")
def leaky_relu(x: Held, negative_slope: float = 0.01) -> Held:
    return activate(activations.LeakyReLU(negative_slope), x)


@rule("hardtanh")
def hardtanh(x: Held, low: float = -1, high: float = 1) -> Held:
    return activate(activations.ReLU6() if (low, high) == (0, 6) else activations.Hardtanh(low, high), x)


@rule("gelu")
def gelu(x: Held, approximate: str = "none") -> Held:
    return activate(activations.GELU(approximate), x)


@rule("softplus")
def softplus(x: Held, beta: float = 1, threshold: float = 20) -> Held:
    return activate(activations.Softplus(beta, threshold), x)


@rule("elu")
def elu(x: Held, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Held:
    require(input_scale > 0, "it mirrors its input")
    return times(activate(activations.ELU(alpha * input_scale), times(x, input_scale)), scale / input_scale)


@rule("celu")
def celu(x: Held, alpha: float = 1) -> Held:
    return elu(x, alpha, 1, 1 / alpha)


def minus_log_sigmoid(z: Symbolic) -> Symbolic:
    return calling(activations.Softplus(threshold=-math.log(np.finfo(float).eps)))(-z)


@rule("log_sigmoid_forward")
def log_sigmoid(x: Held) -> Held:
    return combine(lambda z: -minus_log_sigmoid(z), x)


@rule("glu")
def glu(x: Held, dim: int = -1) -> Held:
    half = x.shape[dim] // 2
    return combine(np.multiply, part(x, dim, 0, half), activate(activations.Sigmoid(), part(x, dim, half)))
