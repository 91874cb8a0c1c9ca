"""The network and the optimizer that an estimator's parameters and weights stand for."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import fastbp as fb
from fastbp.layers.activations import BY_NAME, ElementwiseLayer
from fastbp.layers.base import Layer
from fastbp.model.definition import Definition
from fastbp.model.model import Model
from fastbp.sklearn.objectives import UncorrectedAdam
from fastbp.sklearn.threads import threads_for
from fastbp.sklearn.weights import write_weights
from fastbp.support.checks import one_of
from fastbp.training.optimizers import GradientsOnly, Optimizer

SCIKIT_LEARNS = {"identity": (), "logistic": (fb.Sigmoid(),), "tanh": (fb.Tanh(),), "relu": (fb.ReLU(),)}
ACTIVATIONS = {**{name: (kind(),) for name, kind in BY_NAME.items()}, "prelu": (fb.PReLU(),), **SCIKIT_LEARNS}


def activation_layers(activation: Any) -> tuple[Layer, ...]:
    """One layer, or none. Names may have capitals and underscores."""
    if isinstance(activation, ElementwiseLayer | fb.PReLU) and not activation.array_prefix:
        return (activation,)
    name = activation.lower().replace("_", "") if isinstance(activation, str) else activation
    return ACTIVATIONS[one_of(name, "activation, unless it is an activation layer without a name,", ACTIVATIONS)]


def perceptron_layers(mlp: Any, before: Sequence[Layer] = (), after: Sequence[Layer] = ()) -> list[Layer]:
    """With these layers around each activation."""
    layers: list[Layer] = []
    for weight in mlp.coefs_[:-1]:
        layers += [fb.Dense(np.shape(weight)[1]), *before, *activation_layers(mlp.activation), *after]
    return [*layers, fb.Dense(np.shape(mlp.coefs_[-1])[1])]


def network_for(mlp: Any) -> fb.Network:
    """A network of the weights' shapes: that of the estimator's trainer, if it still fits."""
    layers = perceptron_layers(mlp, [fb.BatchNorm()] * bool(mlp.batch_norm), [fb.Dropout(mlp.dropout)])
    dtype = np.float32 if np.asarray(mlp.coefs_[0]).dtype == np.float32 else np.float64
    wanted = tuple(layers), (len(mlp.coefs_[0]),), dtype
    net = mlp._trainer.net if hasattr(mlp, "_trainer") else None
    if not net or (net.layers, net.input_shape, net.dtype) != wanted:
        net = fb.Network.blank(Model(Definition.chain(*wanted[:2])), dtype)
    with net.engine.lock:  # a new network for these settings would lose the optimizer's state
        net.threads = threads_for(mlp.n_jobs)
        net.precision = mlp.precision
    return net


def plain_network(mlp: Any) -> fb.Network:
    """A new one, of dense layers and activations alone."""
    with (own := network_for(mlp)).engine.lock:
        write_weights(mlp, own)
        state = own.state_dict()
    slopes = [state[f"{position}.weight"] for position, layer in enumerate(own.layers) if isinstance(layer, fb.PReLU)]
    net = fb.Network(perceptron_layers(mlp), own.input_shape, own.dtype, precision=mlp.precision)
    layers = itertools.zip_longest(mlp.coefs_, mlp.intercepts_, slopes)
    arrays = [array for layer in layers for array in layer if array is not None]
    net.load_state_dict(dict(zip(net.engine.arrays.learned, arrays, strict=True)))
    if len(getattr(mlp, "feature_names_in_", ())) > 1:
        net.columns["x"] = list(mlp.feature_names_in_)
    return net


def optimizer_for(mlp: Any, net: fb.Network) -> Optimizer:
    if mlp.solver == "sgd":
        return fb.SGD(mlp.learning_rate_init, mlp.momentum, nesterov=bool(mlp.nesterovs_momentum and mlp.momentum))
    settings = mlp.learning_rate_init, (mlp.beta_1, mlp.beta_2), mlp.epsilon
    if mlp.solver == "adamw":
        matrices = [name for name, slot in net.engine.arrays.slots.items() if len(slot.shape) == 2]
        return fb.AdamW(*settings, 0, groups={name: {"weight_decay": mlp.alpha} for name in matrices})
    return UncorrectedAdam(*settings) if mlp.solver == "adam" else GradientsOnly()
