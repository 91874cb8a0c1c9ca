"""The network and the optimizer that an estimator's parameters and weights stand for."""

from typing import Any

import numpy as np

import fastbp as fb
from fastbp.layers.activations import ElementwiseLayer
from fastbp.layers.base import Layer
from fastbp.model.definition import Definition
from fastbp.model.model import Model
from fastbp.sklearn.objectives import UncorrectedAdam
from fastbp.sklearn.threads import threads_for
from fastbp.training.optimizers import GradientsOnly, Optimizer

ACTIVATIONS: dict[str, list[ElementwiseLayer]] = {
    "identity": [],
    "logistic": [fb.Sigmoid()],
    "tanh": [fb.Tanh()],
    "relu": [fb.ReLU()],
}


def network_for(mlp: Any) -> fb.Network:
    """A network of the weights' shapes: that of the estimator's trainer, if it still fits."""
    layers: list[Layer] = []
    for weight in mlp.coefs_[:-1]:
        layers += [fb.Dense(np.shape(weight)[1]), *ACTIVATIONS[mlp.activation], fb.Dropout(mlp.dropout)]
    layers.append(fb.Dense(np.shape(mlp.coefs_[-1])[1]))
    dtype = np.float32 if np.asarray(mlp.coefs_[0]).dtype == np.float32 else np.float64
    wanted = tuple(layers), (len(mlp.coefs_[0]),), dtype
    net = mlp._trainer.net if hasattr(mlp, "_trainer") else None
    if not net or (net.layers, net.input_shape, net.dtype) != wanted:
        net = fb.Network.blank(Model(Definition.chain(*wanted[:2])), dtype)
    with net.engine.lock:  # a new network for these settings would lose the optimizer's state
        net.engine.settings = net.engine.settings._replace(threads=threads_for(mlp.n_jobs))
        net.precision = mlp.precision
    return net


def weights_of(mlp: Any) -> list[Any]:
    return [array for pair in zip(mlp.coefs_, mlp.intercepts_, strict=True) for array in pair]


def write_weights(mlp: Any, net: fb.Network) -> None:
    net.load_state_dict(dict(zip(net.engine.arrays.learned, weights_of(mlp), strict=True)))


def read_weights(mlp: Any, net: fb.Network) -> None:
    arrays = list(net.state_dict().values())
    mlp.coefs_, mlp.intercepts_ = arrays[::2], arrays[1::2]


def optimizer_for(mlp: Any) -> Optimizer:
    if mlp.solver == "sgd":
        return fb.SGD(mlp.learning_rate_init, mlp.momentum, nesterov=bool(mlp.nesterovs_momentum and mlp.momentum))
    adam = UncorrectedAdam(mlp.learning_rate_init, (mlp.beta_1, mlp.beta_2), mlp.epsilon)
    return adam if mlp.solver == "adam" else GradientsOnly()
