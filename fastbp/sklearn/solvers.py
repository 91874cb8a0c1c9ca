"""The loops of `fit`: epochs of minibatches with scikit-learn's stopping rules, and L-BFGS."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from fastbp.sklearn import messages
from fastbp.sklearn.threads import blas
from fastbp.training.datasets import Examples
from fastbp.training.metrics import Tally
from fastbp.training.trainer import Trainer

SLOWEST_RATE = 1e-6  # the adaptive schedule gives up here

Validate = Callable[[], tuple[float, float]]  # the validation score and loss of the present weights


class _BatchLosses(Tally):
    """scikit-learn weighs batches by their rows, whatever their sample weights."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.training_steps.objective)
        self.means: list[float] = []

    def add_losses(self, losses: Sequence[float]) -> None:
        self.means += losses[::2]


def _epoch(trainer: Trainer, data: Examples, batch_size: int) -> float:
    tally = _BatchLosses(trainer)
    trainer.training_steps.sweep(data, batch_size, tally, lambda _: None)
    *whole, last = tally.means
    return (math.fsum(whole) * batch_size + last * (data.size - len(whole) * batch_size)) / data.size


def _set_rate(trainer: Trainer, rate: float) -> None:
    """scikit-learn's velocity has the rate multiplied in, so past gradients keep the rate that they met."""
    if (velocity := trainer.optimizer.state(trainer.net).moments.get("velocity")) is not None and rate:
        velocity *= trainer.optimizer.lr / rate
    trainer.optimizer.lr = rate


def _batch_size(mlp: Any, rows: int) -> int:
    if mlp.batch_size != "auto" and mlp.batch_size > rows:
        messages.warn(mlp, messages.BATCH_CLIPPED)
    return min(rows, 200 if mlp.batch_size == "auto" else int(mlp.batch_size))


def _has_stalled(mlp: Any, validate: Validate | None) -> bool:
    """Records the epoch's progress."""
    if validate:
        score, loss = validate()
        mlp.validation_scores_.append(score)
        mlp.validation_loss_curve_.append(loss)
        if mlp.verbose:
            print(f"Validation score: {score:f}")
    if mlp.early_stopping:
        improved = score >= mlp.best_validation_score_ + mlp.tol
        if score > mlp.best_validation_score_:
            mlp.best_validation_score_, mlp._best_state = score, mlp._trainer.net.state_dict()
    else:
        improved, mlp.best_loss_ = mlp.loss_ <= mlp.best_loss_ - mlp.tol, min(mlp.best_loss_, mlp.loss_)
    mlp._no_improvement_count = 0 if improved else mlp._no_improvement_count + 1
    return mlp._no_improvement_count > mlp.n_iter_no_change


def descend(mlp: Any, data: Examples, validate: Validate | None, rng: np.random.RandomState, once: bool) -> None:
    """Trains for up to `max_iter` epochs, or `once`, and keeps the estimator's fitted attributes current."""
    trainer, batch_size, order = mlp._trainer, _batch_size(mlp, data.size), np.arange(data.size)
    schedule, mlp.n_iter_ = mlp.learning_rate if mlp.solver == "sgd" else "constant", 0
    earlier_best = mlp.best_validation_score_
    has_diverged = False
    try:
        for _ in range(1 if once else mlp.max_iter):
            if mlp.shuffle:
                data = data._replace(order=(order := order[rng.permutation(len(order))]))
            mlp.loss_ = _epoch(trainer, data, batch_size)
            mlp.loss_curve_.append(mlp.loss_)
            mlp.n_iter_, mlp.t_ = mlp.n_iter_ + 1, mlp.t_ + data.size
            if mlp.verbose:
                print(f"Iteration {mlp.n_iter_}, loss = {mlp.loss_:.8f}")
            if schedule == "invscaling":
                _set_rate(trainer, mlp.learning_rate_init / (mlp.t_ + 1) ** mlp.power_t)
            if _has_stalled(mlp, validate):
                if schedule != "adaptive" or trainer.optimizer.lr <= SLOWEST_RATE:
                    if mlp.verbose:
                        print(f"No gain over tol={mlp.tol} in {mlp.n_iter_no_change} epochs. Stopping.")
                    return
                _set_rate(trainer, trainer.optimizer.lr / 5)
                mlp._no_improvement_count = 0
        if not once:
            messages.warn(mlp, messages.NOT_CONVERGED.format(mlp.max_iter), ConvergenceWarning)
    except KeyboardInterrupt:
        messages.warn(mlp, messages.INTERRUPTED)
    except FloatingPointError as error:
        if not mlp.early_stopping:
            raise ValueError(messages.DIVERGED) from error
        has_diverged = True
        mlp.loss_, mlp.n_iter_ = math.nan, mlp.n_iter_ + 1
        for curve in (mlp.loss_curve_, mlp.validation_scores_, mlp.validation_loss_curve_):
            curve.append(math.nan)
        warnings.warn(f"Training diverged, and the best weights are kept: {error}", ConvergenceWarning, stacklevel=4)
    finally:
        # As in scikit-learn, a warm start that finds nothing better keeps its progress, or the next would repeat it.
        if mlp.early_stopping and (has_diverged or mlp.best_validation_score_ != earlier_best):
            trainer.net.load_state_dict(mlp._best_state)


def lbfgs(mlp: Any, data: Examples) -> None:
    """SciPy's L-BFGS on the flat parameters, whose padding has no gradient and so stays zero."""
    steps, arrays = mlp._trainer.training_steps, mlp._trainer.net.engine.arrays
    accepted, mlp.n_iter_ = arrays.values.astype(np.float64), 0

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        arrays.values[:] = values
        try:
            return steps.run(data, 0, data.size, 1)[0], arrays.gradients.astype(np.float64)
        except FloatingPointError:
            return math.inf, np.zeros_like(values)

    def accept(intermediate_result: Any) -> None:
        accepted[:], mlp.loss_, mlp.n_iter_ = intermediate_result.x, intermediate_result.fun, mlp.n_iter_ + 1

    options = {"maxfun": mlp.max_fun, "maxiter": mlp.max_iter, "gtol": mlp.tol}
    try:
        # SciPy's BLAS threads would spin on the cores that the kernels need, and it has little for them to do.
        with blas.on_one_thread():
            result = minimize(
                loss_and_gradient, accepted.copy(), method="L-BFGS-B", jac=True, callback=accept, options=options
            )
        accepted[:], mlp.loss_ = result.x, result.fun
        if not math.isfinite(result.fun):
            raise ValueError(messages.DIVERGED)
        if result.status:
            messages.warn(mlp, messages.lbfgs_failed(result, mlp.max_iter), ConvergenceWarning)
    except KeyboardInterrupt:
        messages.warn(mlp, messages.INTERRUPTED)
    finally:
        arrays.values[:] = accepted
