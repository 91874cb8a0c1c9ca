"""A network, a loss and an optimizer, and the loop over epochs."""

import math
import numbers
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastbp import files, parts
from fastbp.checks import whole_number
from fastbp.layers.activations import Sigmoid, Softmax
from fastbp.layers.dropout import Dropout
from fastbp.layers.structure import Flatten
from fastbp.network import Network
from fastbp.training.datasets import Dataset, Examples, dataset, validation_dataset
from fastbp.training.history import EarlyStopping, History
from fastbp.training.loss import Loss
from fastbp.training.metrics import Metric, Metrics, Tally, named_metrics
from fastbp.training.optimizers import Optimizer
from fastbp.training.progress import ProgressBar
from fastbp.training.python_loss import LossFunction, PythonLoss
from fastbp.training.repeat import RepeatingSteps
from fastbp.training.schedules import ReduceLROnPlateau
from fastbp.training.steps import Steps

SHUFFLE, SPLIT = range(2)  # streams of random numbers, drawn from the network's seed


class Trainer:
    """Trains `net`. The loss is one of fastbp's, or any function `(output, y) -> (value, grad_output)`."""

    new_steps: ClassVar[Any] = RepeatingSteps  # under MPI, steps that the ranks share

    def __init__(self, net: Network, loss: Loss | LossFunction, optimizer: Optimizer) -> None:
        if not isinstance(net, Network):
            raise ValueError(f"net must be a Network, got {net!r}")
        if not callable(loss) or isinstance(loss, type):
            raise ValueError(f"loss must be a loss such as CrossEntropy(), or a function, got {loss!r}")
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"optimizer must be an optimizer such as Adam(), got {optimizer!r}")
        traced = loss if isinstance(loss, Loss) else PythonLoss(loss)
        last = next((layer for layer in reversed(net.layers) if not isinstance(layer, Flatten | Dropout)), None)
        if traced.takes_logits and isinstance(last, Softmax | Sigmoid):
            raise ValueError(f"{type(loss).__name__} takes logits: remove the network's final {type(last).__name__}")
        self._loss, self._optimizer = loss, optimizer
        self.training_steps: Steps = self.new_steps(net, traced, optimizer)
        self._evaluation_steps = Steps(net, traced, None)
        self.epochs = 0  # completed, over all calls of fit

    @property
    def net(self) -> Network:
        return self.training_steps.net

    @property
    def loss(self) -> Loss | LossFunction:
        return self._loss

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    def step(self, x: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """One update. Returns the mean loss before it."""
        return self.training_steps.step(x, y, sample_weight)

    def evaluate(
        self, x: Any, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None, metrics: Metrics = ()
    ) -> dict[str, float]:
        """The loss in inference mode, the accuracy under a classification loss, and any other metrics."""
        return self._evaluate(dataset(self.net, self.training_steps.loss, x, y, sample_weight), named_metrics(metrics))

    def _with_accuracy(self, metrics: dict[str, Metric]) -> dict[str, Metric]:
        return {"accuracy": "accuracy", **metrics} if self.training_steps.loss.takes_logits else metrics

    def _evaluate(self, data: Dataset, metrics: dict[str, Metric]) -> dict[str, float]:
        tally = Tally(self.training_steps.loss, self._with_accuracy(metrics))
        self._evaluation_steps.sweep(data, self.net.engine.inference_rows, tally, lambda _: None)
        return tally.results()

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.net.engine.model.random_state[0], *stream])

    def fit(
        self,
        x: Any,
        y: ArrayLike | None = None,
        epochs: int = 1,
        batch_size: int = 128,
        shuffle: bool = True,
        validation: Any = None,
        progress: bool = True,
        *,
        sample_weight: ArrayLike | None = None,
        metrics: Metrics = (),
        early_stopping: int | EarlyStopping | None = None,
        callback: Callable[["Trainer", History], object] | None = None,
    ) -> History:
        """Trains for `epochs` more, on arrays or, without `y`, on an iterable of (x, y) batches.

        `validation` is (x, y), an iterable of batches, or a fraction of the rows, which is the same in every call.
        `early_stopping` is a patience or an `EarlyStopping`; the best epoch's weights are restored at the end.
        `callback(trainer, history)` runs after each epoch, and stops the training by returning True.
        """
        epochs = whole_number(epochs, "epochs", 0, math.inf)
        batch_size = whole_number(batch_size, "batch_size", most=math.inf)
        named, loss = named_metrics(metrics), self.training_steps.loss
        data = dataset(self.net, loss, x, y, sample_weight, passes=epochs)
        held_out: Dataset | None = None
        if isinstance(validation, numbers.Real):
            if not isinstance(data, Examples):
                raise ValueError("a validation fraction needs arrays: with batches, pass the validation data itself")
            data, held_out = data.split(float(validation), self._rng(SPLIT))
        elif validation is not None:
            held_out = validation_dataset(self.net, loss, validation, epochs)
        validated = ["loss", *self._with_accuracy(named)] if held_out is not None else []
        history = History({name: [] for name in ["loss", *named, *(f"val_{name}" for name in validated)]})
        stopping, best = _stopping_rule(early_stopping, history), None
        if callback is not None and not callable(callback):
            raise ValueError(f"callback must be a function (trainer, history), got {callback!r}")

        for epoch in range(epochs):
            title = f"epoch {epoch + 1}/{epochs}" if progress and self.training_steps.shows_progress else None
            for name, value in self._epoch(data, held_out, batch_size, shuffle, named, title).items():
                history[name].append(value)
            if isinstance(self.optimizer.schedule, ReduceLROnPlateau):
                self.optimizer.schedule.observe(history.get("val_loss", history["loss"])[-1])
            history.best_epoch, has_stalled = stopping.progress(history) if stopping else (None, False)
            best = self.net.state_dict() if history.best_epoch == epoch else best
            answer = callback and callback(self, history)
            if has_stalled or (isinstance(answer, bool | np.bool_) and answer):
                break
        if best is not None:
            self.net.load_state_dict(best)
        return history

    def _epoch(
        self,
        data: Dataset,
        held_out: Dataset | None,
        batch_size: int,
        shuffle: bool,
        metrics: dict[str, Metric],
        title: str | None,
    ) -> dict[str, float]:
        tally, total = Tally(self.training_steps.loss, metrics), None
        if isinstance(data, Examples):
            data = data.shuffled(self._rng(SHUFFLE, self.epochs)) if shuffle else data
            total = math.ceil(data.size / batch_size)
        with ProgressBar(desc=title, total=total, unit="step", miniters=1) if title else nullcontext() as bar:

            def advance(steps: int) -> None:
                if bar is not None:
                    bar.set_postfix(loss=f"{tally.loss:.4g}", refresh=False)
                    bar.update(steps)

            self.training_steps.sweep(data, batch_size, tally, advance)
            self.epochs += 1
            results = tally.results()
            if held_out is not None:
                results |= {f"val_{name}": value for name, value in self._evaluate(held_out, metrics).items()}
            if bar is not None:
                bar.set_postfix({name: f"{value:.4g}" for name, value in results.items()}, refresh=False)
        return self.training_steps.agree_on(results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the network, the optimizer, its schedule and the random state to one safetensors file."""
        with self.net.engine.lock:
            description, arrays = self.net.to_record()
            description["optimizer state"], moments = self.optimizer.state(self.net).to_record(self.net.engine.model)
        loss, optimizer = parts.describe((self.loss, self.optimizer))
        description["trainer"] = {"loss": loss, "optimizer": optimizer, "epochs": self.epochs}
        self.net.write_file(path, description, arrays | moments)

    @classmethod
    def load(cls, path: str | os.PathLike[str], custom: Mapping[str, Any] | None = None) -> "Trainer":
        """Resumes from `save`. `custom` supplies your own layers, loss or schedule by name."""
        with files.read(path) as record:
            saved = record.section("trainer", loss=dict, optimizer=dict, epochs=int)
            net = Network.from_record(record, custom)
            trainer = cls(net, *parts.rebuild([saved["loss"], saved["optimizer"]], custom or {}))
            trainer.epochs = whole_number(saved["epochs"], "epochs", 0, 2**62)
            trainer.optimizer.state(net).restore(net.engine.model, record)
        return trainer

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.net, self.loss, self.optimizer), {"epochs": self.epochs}


def _stopping_rule(rule: int | EarlyStopping | None, history: History) -> EarlyStopping | None:
    if rule is None or rule is False:
        return None
    rule = rule if isinstance(rule, EarlyStopping) else EarlyStopping() if rule is True else EarlyStopping(rule)
    if rule.monitor not in history:
        needs_validation = f"{rule.monitor}".startswith("val_") and "val_loss" not in history
        hint = "pass validation=" if needs_validation else f"there are {list(history)}"
        raise ValueError(f"early stopping watches {rule.monitor!r}, which this fit does not measure: {hint}")
    return rule
