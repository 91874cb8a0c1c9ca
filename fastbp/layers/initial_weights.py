"""The rules behind `init=`, for a weight of (…, in, out)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastbp.data.numeric import as_numbers
from fastbp.graph.values import Shape
from fastbp.layers.base import Weight
from fastbp.support.checks import one_of

type Rule = Callable[[Shape, np.random.Generator], Any]
type Init = str | Rule | None


def _uniform(shape: Shape, rng: np.random.Generator, fans: int) -> np.ndarray:
    bound = math.sqrt(6 / fans)
    return rng.uniform(-bound, bound, shape)


def _orthogonal(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Uniform among the matrices of (all inputs, out) with orthonormal columns or, if they are fewer, rows."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return (q if rows >= columns else q.T).reshape(shape)


RULES: dict[str, Rule] = {
    "he": lambda shape, rng: _uniform(shape, rng, math.prod(shape[:-1])),
    "glorot": lambda shape, rng: _uniform(shape, rng, math.prod(shape[:-2]) * sum(shape[-2:])),
    "orthogonal": _orthogonal,
    "zeros": lambda shape, rng: np.zeros(shape),
}


def check_init(init: Init) -> None:
    if not (init is None or callable(init)):
        one_of(init, "init, unless it is a function (shape, rng),", RULES)


def _drawn(rule: Rule, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    array = as_numbers(rule(shape, rng), "the result of init")
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"init must give finite numbers of the shape that it gets, {shape}, got {array.shape}")
    return array


def weight_and_bias(init: Init, shape: Shape, biases: int) -> tuple[Weight, Weight]:
    """Without a rule, both are as in PyTorch. With one, the bias is zeros."""
    if init is None:
        fan_in = math.prod(shape[:-1])
        return Weight.uniform(shape, fan_in), Weight.uniform((biases,), fan_in)
    rule = RULES[init] if isinstance(init, str) else init
    return Weight(shape, partial(_drawn, rule, shape)), Weight.filled((biases,), 0)
