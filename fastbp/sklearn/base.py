"""What the classifier and the regressor share: scikit-learn's parameters, methods and fitted attributes."""

import copy
import math
from contextlib import nullcontext
from dataclasses import dataclass, fields
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import check_scoring
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

import fastbp as fb
from fastbp.sklearn import few_rows, solvers
from fastbp.sklearn.networks import network_for, optimizer_for, plain_network
from fastbp.sklearn.objectives import loss_for
from fastbp.sklearn.samples import Samples, checked_weights, dense
from fastbp.sklearn.settings import check_settings
from fastbp.sklearn.spares import with_spare_trainer
from fastbp.sklearn.twin import twin_of
from fastbp.sklearn.weights import in_targets_units, read_weights, write_weights
from fastbp.support.pickles import Pickled
from fastbp.training.datasets import Examples
from fastbp.training.steps import Steps

INPUT = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}


class LocalTrainer(fb.Trainer):
    """An estimator works in its own process, also in a script that uses MPI."""

    def _new_steps(self, net: fb.Network) -> Steps:
        return Steps(net, self._objective, self.optimizer)


@dataclass(eq=False, repr=False)
class Architecture:
    """The parameters that may be passed by position."""

    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"


@dataclass(kw_only=True, eq=False, repr=False)
class BaseMLP(Architecture, Pickled, BaseEstimator):
    """`coefs_` and `intercepts_` are the model. They are copied into the network whenever it is used."""

    solver: str = "adam"
    alpha: float = 1e-4
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 1e-3
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dropout: float = 0.0
    scoring: Any = None
    n_jobs: int | None = None
    precision: str = "full"
    batch_norm: bool = False

    peer: ClassVar[Any]  # scikit-learn's own class
    _target_scaling = None  # the mean and the spread by which the network's targets are standardised
    _network_state = None  # see `weights.py`

    def _targets(self, y: Any, reset: bool, incremental: bool) -> np.ndarray:
        """y, which may be sparse, as an array of (n, outputs). With `reset`, it learns y's form first."""
        raise NotImplementedError

    def _output_activation(self) -> str:
        raise NotImplementedError

    def _decisions(self, outputs: np.ndarray) -> np.ndarray:
        """What `predict` returns for the network's outputs."""
        raise NotImplementedError

    def _default_score(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray | None) -> float:
        raise NotImplementedError

    def _with_class_weights(self, weights: np.ndarray | None, y: np.ndarray, incremental: bool) -> np.ndarray | None:
        return weights

    def _scaling_of(self, samples: Samples) -> tuple[np.ndarray, np.ndarray] | None:
        return None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Trains the model. A validation set of your own replaces the `validation_fraction` of early stopping."""
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("a validation set needs both X_val and y_val")
        return self._fit(X, y, sample_weight, None if X_val is None else (X_val, y_val, sample_weight_val), False)

    def _fit(self, X: Any, y: Any, sample_weight: Any, validation: Any, incremental: bool) -> Self:
        # `get_params` would list only those that a subclass's own `__init__` takes.
        hidden = check_settings({field.name: getattr(self, field.name) for field in fields(self)})
        rng = check_random_state(self.random_state)
        if self.early_stopping and incremental:
            raise ValueError("partial_fit does not support early_stopping=True")
        if validation and self.solver == "lbfgs":
            raise ValueError('a validation set needs the solver "adam" or "sgd"')
        reset = not hasattr(self, "coefs_") or not (self.warm_start or incremental)
        data = self._checked(X, y, sample_weight, reset=reset, incremental=incremental)
        held_out = self._checked(*validation, reset=False, incremental=True) if validation else None
        if reset:
            self._initialise([data.X.shape[1], *hidden, data.targets.shape[1]], data.X.dtype, rng)
            self._scale_targets(self._scaling_of(data))
        self._prepare_trainer(is_resumed=incremental and not reset, rng=rng)
        data = data._replace(weights=self._with_class_weights(data.weights, data.y, incremental))
        if self.early_stopping and self.solver != "lbfgs" and not held_out:
            data, held_out = data.split(self.validation_fraction, is_classifier(self) and self.n_outputs_ == 1, rng)
        with nullcontext() if incremental else with_spare_trainer(self):
            net, objective = self._trainer.net, self._trainer.training_steps.objective
            examples = Examples.checked(net, objective, data.X, self._for_loss(data.targets), data.weights)
            try:
                if self.solver == "lbfgs":
                    solvers.lbfgs(self, examples)
                else:
                    self._start_curves(reset, bool(held_out))
                    validate = partial(self._validate, held_out) if held_out else None
                    solvers.descend(self, examples, validate, rng, incremental)
            finally:
                read_weights(self, net)
        return self

    def _checked(self, X: Any, y: Any, sample_weight: Any, *, reset: bool, incremental: bool) -> Samples:
        X, y = validate_data(self, X, y, reset=reset, multi_output=True, y_numeric=not is_classifier(self), **INPUT)
        y = column_or_1d(dense(y), warn=True) if y.shape[1:] == (1,) else y
        return Samples(X, dense(y), self._targets(y, reset, incremental), checked_weights(sample_weight, y.shape[0]))

    def _for_loss(self, targets: np.ndarray) -> np.ndarray:
        if self._target_scaling:
            mean, spread = self._target_scaling
            targets = (targets - mean) / spread
        return targets.argmax(axis=1) if self.out_activation_ == "softmax" else targets.astype(self._trainer.net.dtype)

    def _scale_targets(self, scaling: Any) -> None:
        """For new weights, which are those of the network."""
        self._target_scaling, self._network_state = scaling, None
        if scaling:
            self.coefs_[-1] *= scaling[1]
            self.intercepts_[-1] = in_targets_units(self, self.intercepts_[-1])

    def _initialise(self, sizes: list[int], dtype: np.dtype, rng: np.random.RandomState) -> None:
        """Glorot's rule, for the biases too, with the draws in scikit-learn's order."""
        self.n_layers_, self.n_outputs_, self.out_activation_ = len(sizes), sizes[-1], self._output_activation()
        self.coefs_, self.intercepts_, self.t_ = [], [], 0
        for inputs, outputs in pairwise(sizes):
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / (inputs + outputs))
            self.coefs_.append(rng.uniform(-bound, bound, (inputs, outputs)).astype(dtype, copy=False))
            self.intercepts_.append(rng.uniform(-bound, bound, outputs).astype(dtype, copy=False))

    def _start_curves(self, reset: bool, is_validated: bool) -> None:
        if reset or not hasattr(self, "loss_curve_"):
            self.loss_curve_, self._no_improvement_count = list[float](), 0
            self.validation_scores_: list[float] | None = None
            self.validation_loss_curve_: list[float] | None = None
            self.best_validation_score_: float | None = None
            self.best_loss_: float | None = None
        if is_validated and self.validation_scores_ is None:
            self.validation_scores_, self.validation_loss_curve_ = [], []
        if self.early_stopping:
            self._best_state = self._trainer.net.state_dict()
        if self.early_stopping and self.best_validation_score_ is None:
            self.best_validation_score_ = -math.inf
        if not self.early_stopping and self.best_loss_ is None:
            self.best_loss_ = math.inf

    def _validate(self, samples: Samples) -> tuple[float, float]:
        X, y, targets, weights = samples
        outputs = self._trainer.net.predict(X)
        loss = self._trainer.loss(outputs, self._for_loss(targets), weights)[0]
        outputs = in_targets_units(self, outputs)
        if self.scoring in (None, "loss"):
            return -loss if self.scoring else self._default_score(targets, outputs, weights), loss
        read_weights(self, self._trainer.net)
        on_arrays = copy.copy(self)
        on_arrays.__dict__.pop("feature_names_in_", None)
        options = {} if weights is None else {"sample_weight": weights}
        return check_scoring(self, self.scoring)(on_arrays, X, y, **options), loss

    def _prepare_trainer(self, is_resumed: bool, rng: np.random.RandomState) -> None:
        old, loss = getattr(self, "_trainer", None), loss_for(self)
        if not is_resumed:
            self.__dict__.pop("_trainer", None)  # a shallow copy of this estimator may still use it
        net = network_for(self)
        optimizer = optimizer_for(self, net)
        if is_resumed and old and old.net is net and type(old.optimizer) is type(optimizer):
            self._trainer: fb.Trainer = old if old.loss == loss else LocalTrainer(net, loss, old.optimizer)
        else:
            self._trainer = LocalTrainer(net, loss, optimizer)
            if self.dropout:
                # A whole-number `random_state` gives each call one seed, so the masks go on from the samples seen.
                net.engine.arrays.random_state[:] = rng.randint(2**31 - 1), self.t_
        write_weights(self, net)

    def _is_checked(self, X: Any) -> bool:
        """Whether scikit-learn's checks would pass a few rows as they are. They take longer than the prediction."""
        is_plain = type(X) is np.ndarray and X.ndim == 2 and X.dtype in INPUT["dtype"]
        fits = is_plain and hasattr(self, "coefs_") and X.shape[1] == getattr(self, "n_features_in_", None)
        is_few = fits and 0 < len(X) <= few_rows.MOST_ROWS
        return is_few and not hasattr(self, "feature_names_in_") and bool(np.isfinite(X).all())

    def _outputs(self, X: Any) -> np.ndarray:
        """The last layer's outputs, before its activation."""
        if not self._is_checked(X):
            check_is_fitted(self)
            X = validate_data(self, X, reset=False, **INPUT)
        if (outputs := few_rows.outputs(self, X)) is not None:
            return outputs.astype(np.result_type(X.dtype, outputs.dtype), copy=False)
        net = network_for(self)
        with net.engine.lock:
            write_weights(self, net)
            return in_targets_units(self, net.predict(X)).astype(np.result_type(X.dtype, net.dtype), copy=False)

    def predict(self, X: Any) -> np.ndarray:
        return self._decisions(self._outputs(X))

    def to_sklearn(self) -> Any:
        """A genuine scikit-learn estimator with these weights, which needs no fastbp."""
        check_is_fitted(self)
        return twin_of(self)

    def to_network(self) -> fb.Network:
        """A new `Network` with these weights. It gives a classifier's logits, and a regressor's predictions.

        Under the Poisson loss, it gives their logarithms.
        """
        check_is_fitted(self)
        return plain_network(self)
