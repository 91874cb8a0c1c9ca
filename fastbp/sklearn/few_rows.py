"""An estimator's outputs for a few rows, from its weights where they lie.

Users may change `coefs_` in place, so a network would have to copy and pack them all for every call.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from fastbp.graph.ops.linear import MatMul
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Shape
from fastbp.ops.arrays import operands
from fastbp.ops.graphs import Function
from fastbp.ops.prepared import Prepared
from fastbp.runtime.sizing import WEIGHT_WORK, Cost
from fastbp.sklearn.networks import ACTIVATIONS, weights_of
from fastbp.sklearn.threads import threads_for

MOST_ROWS = 64


def _perceptron(activation: str, x: Symbolic, *weights: Symbolic) -> Symbolic:
    x = emit(MatMul(), x, *weights[:2])
    for w, bias in zip(weights[2::2], weights[3::2], strict=True):
        for layer in ACTIVATIONS[activation]:
            x = layer.on(x)
        x = emit(MatMul(), x, w, bias)
    return x


@lru_cache(maxsize=64)
def _prepared(activation: str, dtype: np.dtype, threads: int, x: Shape, *weights: Shape) -> Prepared:
    work = sum(inputs * outputs for inputs, outputs in weights[::2])
    function = Function(_perceptron, (activation,), (x[1:], *weights), Cost(work, WEIGHT_WORK * work), threads=threads)
    return Prepared(function.forward(dtype, x[0]), dtype, [(x[0], *weights[-1])])


def outputs(mlp: Any, x: Any) -> np.ndarray | None:
    """None unless x is a few dense rows. It computes in the type of the weights, as the network does."""
    weights = weights_of(mlp)
    if not (
        type(x) is np.ndarray
        and len(x) <= MOST_ROWS
        and type(weights[0]) is np.ndarray
        and weights[0].dtype.char in "fd"
    ):
        return None
    *weights, x = operands("coefs_ intercepts_ " * len(mlp.coefs_) + "X", *weights, x)
    prepared = _prepared(mlp.activation, x.dtype, threads_for(mlp.n_jobs), x.shape, *[w.shape for w in weights])
    return prepared.result((x, *weights), None)
