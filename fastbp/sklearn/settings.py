"""Checks on the estimators' parameters. As in scikit-learn, they run in `fit`."""

import math
from typing import Any

import numpy as np

from fastbp.sklearn.networks import activation_layers
from fastbp.support.checks import PRECISIONS, flag, one_of, real_number, whole_number

CHOICES = {
    "solver": ("lbfgs", "sgd", "adam", "adamw"),
    "learning_rate": ("constant", "invscaling", "adaptive"),
    "loss": ("squared_error", "poisson", "absolute_error", "huber"),
    "precision": PRECISIONS,
}
RANGES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("alpha", "power_t", "tol"), (0,)),
    **dict.fromkeys(("learning_rate_init", "epsilon"), (0, math.inf, "least")),
    **dict.fromkeys(("validation_fraction", "beta_1", "beta_2", "dropout"), (0, 1, "most")),
    "momentum": (0, 1),
}
COUNTS = {"max_iter": None, "max_fun": None, "batch_size": "auto", "n_iter_no_change": math.inf}  # or this value
FLAGS = ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping", "batch_norm", "scale_targets")


def check_settings(settings: dict[str, Any]) -> list[int]:
    """Returns the hidden layers' sizes."""
    for name, value in settings.items():
        if name in CHOICES:
            one_of(value, name, CHOICES[name])
        elif name in RANGES:
            real_number(value, name, *RANGES[name])
        elif name in FLAGS:
            flag(value, name)
        elif name in COUNTS and (value is None or value != COUNTS[name]):
            whole_number(value, name, most=math.inf)
    activation_layers(settings["activation"])
    if settings["dropout"] and settings["solver"] == "lbfgs":
        raise ValueError('dropout needs the solver "adam" or "sgd": L-BFGS cannot work on a random objective')
    if settings["batch_norm"] and settings["solver"] == "lbfgs":
        raise ValueError('batch_norm needs the solver "adam" or "sgd": L-BFGS keeps no running statistics')
    if settings.get("scale_targets") and settings["loss"] == "poisson":
        raise ValueError('scale_targets does not go with loss="poisson", whose targets are counts')
    return [whole_number(size, "hidden_layer_sizes") for size in np.atleast_1d(settings["hidden_layer_sizes"]).tolist()]
