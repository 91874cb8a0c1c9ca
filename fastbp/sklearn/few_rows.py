"""An estimator's outputs for a few rows, from its weights where they lie.

Users may change `coefs_` in place, so a network would have to copy and pack them all for every call.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from fastbp.graph.ops.linear import MatMul
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Shape
from fastbp.layers.activations import PReLU
from fastbp.ops.arrays import operands
from fastbp.ops.graphs import Function
from fastbp.ops.prepared import Prepared
from fastbp.runtime.sizing import WEIGHT_WORK, Cost
from fastbp.sklearn.networks import activation_layers
from fastbp.sklearn.threads import threads_for
from fastbp.sklearn.weights import weights_of

MOST_ROWS = 64


def _perceptron(activation: tuple[Any, ...], x: Symbolic, *weights: Symbolic) -> Symbolic:
    x = emit(MatMul(), x, *weights[:2])
    for w, bias in zip(weights[2::2], weights[3::2], strict=True):
        for layer in activation:
            x = layer.on(x)
        x = emit(MatMul(), x, w, bias)
    return x


@lru_cache(maxsize=64)
def _prepared(activation: tuple[Any, ...], dtype: np.dtype, threads: int, x: Shape, *weights: Shape) -> Prepared:
    work = sum(inputs * outputs for inputs, outputs in weights[::2])
    function = Function(_perceptron, (activation,), (x[1:], *weights), Cost(work, WEIGHT_WORK * work), threads=threads)
    return Prepared(function.forward(dtype, x[0]), dtype, [(x[0], *weights[-1])])


def outputs(mlp: Any, x: Any) -> np.ndarray | None:
    """None unless x is a few dense rows, and those are all the weights.

    It computes in the type of the weights, as the network does.
    """
    weights, activation = weights_of(mlp), activation_layers(mlp.activation)
    are_few_rows = type(x) is np.ndarray and len(x) <= MOST_ROWS
    are_floats = type(weights[0]) is np.ndarray and weights[0].dtype.char in "fd"
    if not (are_few_rows and are_floats) or any(isinstance(layer, PReLU) for layer in activation):
        return None
    *weights, x = operands("coefs_ intercepts_ " * len(mlp.coefs_) + "X", *weights, x)
    prepared = _prepared(activation, x.dtype, threads_for(mlp.n_jobs), x.shape, *[w.shape for w in weights])
    return prepared.result((x, *weights), None)
