"""A fitted estimator as scikit-learn's own, with the private state from which that goes on training."""

import copy
import inspect
from typing import Any

import numpy as np
from sklearn.neural_network._stochastic_optimizers import AdamOptimizer, SGDOptimizer

import fastbp as fb
from fastbp.sklearn.networks import SCIKIT_LEARNS, activation_layers

SHARED_STATE = ("_label_binarizer", "_no_improvement_count")  # beside the fitted attributes


def twin_of(mlp: Any) -> Any:
    """A solver or a loss that scikit-learn lacks gives way to its default, which only further training would notice."""
    settings = {name: getattr(mlp, name) for name in inspect.signature(mlp.peer).parameters}
    names = [name for name, layers in SCIKIT_LEARNS.items() if layers == activation_layers(mlp.activation)]
    if not names:
        raise ValueError(f"scikit-learn has no activation {mlp.activation!r}: use to_network()")
    is_ours = {"solver": mlp.solver == "adamw", "loss": mlp.loss in ("absolute_error", "huber")}
    twin = mlp.peer(
        **{name: value for name, value in settings.items() if not is_ours.get(name)} | {"activation": names[0]}
    )
    for name, value in vars(mlp).items():
        if name.endswith("_") or name in SHARED_STATE:
            setattr(twin, name, copy.deepcopy(value))
    # Early stopping ends on these unless a later epoch does better. scikit-learn's fit leaves them shared, too.
    twin._best_coefs = twin.coefs_
    twin._best_intercepts = twin.intercepts_
    if hasattr(mlp, "_trainer") and not mlp._network_state and (optimizer := _twin_optimizer(mlp)):
        twin._optimizer = optimizer
    return twin


def _twin_optimizer(mlp: Any) -> Any:
    """What `partial_fit` goes on with. L-BFGS leaves nothing."""
    optimizer, own = mlp._trainer.optimizer, mlp._trainer.net.engine.arrays
    state = optimizer.state(mlp._trainer.net)

    def moment(name: str) -> list[np.ndarray]:
        """In scikit-learn's order: all the weights, then all the biases."""
        flat = state.moments[name] if name in state.moments else np.zeros_like(own.gradients)
        arrays = list(own.copies(flat, own.learned).values())
        return arrays[::2] + arrays[1::2]

    if isinstance(optimizer, fb.Adam):
        adam = AdamOptimizer([], optimizer.lr, *optimizer.betas, optimizer.eps)
        adam.t = state.steps
        adam.ms = moment("mean")
        adam.vs = moment("mean_square")
        return adam
    if isinstance(optimizer, fb.SGD):
        sgd = SGDOptimizer(
            [], mlp.learning_rate_init, mlp.learning_rate, optimizer.momentum, optimizer.nesterov, mlp.power_t
        )
        sgd.learning_rate = optimizer.lr
        sgd.velocities = [-optimizer.lr * velocity for velocity in moment("velocity")]
        return sgd
    return None
