"""A network, a loss and an optimizer, with the checks on what users ask of them."""

import math
import numbers
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from fastbp.network import Network, files, processes
from fastbp.support.checks import whole_number
from fastbp.support.components import Describer, rebuild
from fastbp.support.pickles import Pickled
from fastbp.training.averaging import MovingAverage
from fastbp.training.bookmark import Bookmark
from fastbp.training.checkpoints import Checkpoint
from fastbp.training.datasets import Dataset, Examples, dataset, validation_dataset
from fastbp.training.fitting import SPLIT, Fit, random_stream
from fastbp.training.history import EarlyStopping, History
from fastbp.training.metrics import HeadMetrics, Metrics, Sums, Tally, head_metrics, result_names, with_accuracy
from fastbp.training.objective import Objective
from fastbp.training.optimizers import Optimizer
from fastbp.training.repeat import RepeatingSteps
from fastbp.training.steps import Steps


class Trainer(Pickled):
    """Trains `net`. The loss is one of fastbp's, a `Loss`, or any function `(output, y) -> (value, grad_output)`.

    For a network with a dict or tuple of outputs, it may be a dict or tuple of losses. Their sum is minimised, each
    times its entry in `loss_weights`, or 1. With `ema`, such as 0.999, the network `averaged` keeps a moving average of
    the weights and running statistics, in which each step counts 1 − ema.
    """

    def __init__(
        self, net: Network, loss: Any, optimizer: Optimizer, loss_weights: Any = None, *, ema: float | None = None
    ) -> None:
        if not isinstance(net, Network):
            raise ValueError(f"net must be a Network, got {net!r}")
        self._loss = _unchangeable(loss)
        self._loss_weights = _unchangeable(loss_weights)
        self._objective = Objective(net.engine.model, self._loss, loss_weights)
        if not isinstance(optimizer, Optimizer):
            raise ValueError(f"optimizer must be an optimizer such as Adam(), got {optimizer!r}")
        self._optimizer = optimizer
        self.training_steps = self._new_steps(net)
        self._average = self.training_steps.average = None if ema is None else MovingAverage(net, ema)
        self._evaluation_steps = Steps(net, self._objective, None)
        self.epochs = 0  # completed, over all calls of fit
        self.history = History()  # of the latest fit, however that ended
        self.bookmark: Bookmark | None = None  # in an epoch that was cut short
        self.last_checkpoint: tuple[Path, int] | None = None  # that it has written, and after how many epochs

    def _new_steps(self, net: Network) -> Steps:
        job = net, self._objective, self._optimizer
        return processes.current().shared_steps(*job) or RepeatingSteps(*job)

    @property
    def net(self) -> Network:
        return self.training_steps.net

    @property
    def loss(self) -> Any:
        return self._loss

    @property
    def loss_weights(self) -> Any:
        return self._loss_weights

    @loss_weights.setter
    def loss_weights(self, weights: Any) -> None:
        with self.net.engine.lock:
            self._objective.weigh(weights)
            self._loss_weights = _unchangeable(weights)

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def ema(self) -> float | None:
        return self._average.decay if self._average else None

    @property
    def averaged(self) -> Network | None:
        """The network that holds the moving average, if there is `ema`."""
        return self._average.net if self._average else None

    @property
    def steps(self) -> int:
        """How many the optimizer has taken on this network."""
        return self.training_steps.taken

    def step(self, x: Any, y: Any = None, sample_weight: Any = None) -> float:
        """One update. Returns the mean loss before it.

        x is (n, *input_shape) and y is what the loss takes, or either is a dict or tuple of such arrays.
        `sample_weight` has an entry for each sample, or for each pixel.
        """
        return self.training_steps.step(x, y, sample_weight)

    def evaluate(self, x: Any, y: Any = None, sample_weight: Any = None, metrics: Metrics = ()) -> dict[str, float]:
        """The loss in inference mode, the accuracy under a classification loss, and any other metrics.

        The data are as in `step`, of any length, or an iterable of batches. `metrics` are as in `fit`.
        """
        data = dataset(self.net, self._objective, x, y, sample_weight)
        return self._evaluate(data, head_metrics(self._objective, metrics))

    def _evaluate(self, data: Dataset, metrics: HeadMetrics) -> dict[str, float]:
        tally = Tally(self._objective, with_accuracy(self._objective, metrics))
        self._evaluation_steps.sweep(data, None, tally, lambda _: None)
        return tally.results()

    def fit(
        self,
        x: Any,
        y: Any = None,
        epochs: int = 1,
        batch_size: int = 128,
        shuffle: bool = True,
        validation: Any = None,
        progress: bool = True,
        *,
        sample_weight: Any = None,
        metrics: Metrics = (),
        early_stopping: int | EarlyStopping | None = None,
        callback: Callable[[Trainer, History], object] | None = None,
        on_step: Callable[[Trainer, float], object] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> History:
        """Trains for `epochs` more, on arrays or, without `y`, on an iterable of (x, y) batches.

        x, y and `sample_weight` are as in `step`. Arrays go in batches of `batch_size`, in a new order each epoch if
        `shuffle`. `progress` shows a bar.
        `metrics` are functions `(output, y)`, or names: "accuracy", "top5", "f1", "iou", "auc", "mae", "rmse", "r2".
        `validation` is (x, y), an iterable of batches, or a fraction of the rows, which is the same in every call.
        `early_stopping` is a patience or an `EarlyStopping`; the best epoch's weights are restored at the end.
        `callback(trainer, history)` runs after each epoch, and stops the training by returning True.
        `on_step(trainer, loss)` runs after each step, and may do the same.
        `checkpoint` is a file that is saved after each epoch. If it exists, training goes on from there, and
        `epochs` is the total.

        If it is cut short, `trainer.history` has the epochs so far. Early stopping still restores the best weights.
        Otherwise the next `fit` on the same arrays goes on at the next batch, and counts that epoch as its first.
        """
        epochs = whole_number(epochs, "epochs", 0, math.inf)
        batch_size = whole_number(batch_size, "batch_size", most=math.inf)
        objective = self._objective
        named = head_metrics(objective, metrics)
        data = dataset(self.net, objective, x, y, sample_weight, passes=epochs)
        held_out: Dataset | None = None
        if validation is not None and not isinstance(validation, numbers.Real):
            held_out = validation_dataset(self.net, objective, validation, data, epochs)
        validated = result_names(objective, with_accuracy(objective, named)) if validation is not None else []
        names = *result_names(objective, named), *(f"val_{name}" for name in validated), "lr"
        history = History({name: [] for name in names})
        stopping = _stopping_rule(early_stopping, history)
        _check_function(callback, "callback must be a function (trainer, history)")
        _check_function(on_step, "on_step must be a function (trainer, loss)")
        saver = None if checkpoint is None else Checkpoint(checkpoint, self, data, epochs)
        resumed = saver and saver.resume()  # before the split, which follows from the random state
        if isinstance(validation, numbers.Real):
            if not isinstance(data, Examples):
                raise ValueError("a validation fraction needs arrays: with batches, pass the validation data itself")
            data, held_out = data.split(float(validation), random_stream(self.net, SPLIT))

        validate = None if held_out is None else partial(self._evaluate, held_out, named)
        order = epochs, batch_size, shuffle, progress and self.training_steps.shows_progress
        fit = Fit(self, data, *order, named, validate, stopping, callback, history, on_step, saver)
        if resumed:
            fit.go_on_from(resumed)
        fit.run()
        return history

    def _prepare_losses(self) -> None:
        for head in self._objective.heads:
            head.loss.prepare_to_save(self._objective.layout(head, self.net.engine.model))

    def _by_output(self) -> tuple[Any, list[float | None] | None]:
        """The loss, or else a list of the losses and one of their weights, with an entry for each output."""
        if self._objective.heads[0].key is None:
            return self.loss, None
        structure = self.net.engine.model.output_structure
        weights = {head.key: head.weight for head in self._objective.heads}
        return structure.split(self.loss, "loss", needs_all=False), [*map(weights.get, structure.keys or ())]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the network, the optimizer, its schedule, the random state and the history to one safetensors file."""
        processes.current().write_file(path, *self.to_record())

    def to_record(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What a file holds: a description for JSON, and the arrays."""
        self._prepare_losses()
        with self.net.engine.lock:
            description, arrays = self.net.to_record()
            description["optimizer state"], moments = self.optimizer.state(self.net).to_record(self.net.engine.arrays)
            if self._average:
                description["average"], averaged = self._average.to_record()
                arrays |= averaged
        loss, weights, optimizer = Describer().plain((*self._by_output(), self.optimizer))
        description["trainer"] = {"loss": loss, "loss_weights": weights, "optimizer": optimizer, "epochs": self.epochs}
        description["history"], curves = self.history.to_record()
        arrays |= moments | curves
        if bookmark := self.bookmark:
            description["bookmark"], outputs = bookmark.to_record()
            arrays |= outputs
        return description, arrays

    @classmethod
    def load(cls, path: str | os.PathLike[str], custom: Mapping[str, Any] | None = None) -> Trainer:
        """Resumes from `save`. `custom` supplies your own layers, loss or schedule by name."""
        with files.read(path) as record:
            saved = record.section("trainer", loss=dict | list, loss_weights=list | None, optimizer=dict, epochs=int)
            net = Network.from_record(record, custom)
            structure = net.engine.model.output_structure
            loss, optimizer = rebuild([saved["loss"], saved["optimizer"]], custom or {})
            weights = saved.get("loss_weights")
            if isinstance(loss, tuple) and structure.keys:
                loss, weights = (_without_none(structure.join(each)) for each in (loss, weights or ()))
            options = {} if weights is None else {"loss_weights": weights}  # a subclass may take neither
            if "average" in record.description:
                options["ema"] = record.section("average", decay=float)["decay"]
            trainer = cls(net, loss, optimizer, **options)
            trainer.restore_progress(record)
        return trainer

    def restore_progress(self, record: files.Record) -> None:
        """All that training has changed, but for the network itself and the settings."""
        net = self.net
        self.epochs = whole_number(record.section("trainer")["epochs"], "epochs", 0, 2**62)
        self.optimizer.state(net).restore(net.engine.arrays, record)
        if self._average:
            self._average.restore(record)
        if "history" in record.description:  # the first files have none
            self.history = History.from_record(record)
        self.bookmark = None
        if "bookmark" in record.description:
            self.bookmark = Bookmark.from_record(
                record, len(self._objective.heads), len(net.engine.model.output_shapes)
            )

    def _pickled_state(self) -> dict[str, Any]:
        self._prepare_losses()
        loss, weights = (dict(each) if isinstance(each, Mapping) else each for each in (self.loss, self.loss_weights))
        parts = {"net": self.net, "loss": loss, "optimizer": self.optimizer, "loss_weights": weights}
        bookmark = None
        if self.bookmark:
            job, sums, outputs = self.bookmark
            bookmark = job, [(*each[:-1], dict(each.measured)) for each in sums], outputs
        state = {
            "parts": parts | {"ema": self.ema},
            "epochs": self.epochs,
            "history": self.history,
            "bookmark": bookmark,
        }
        return state | {"average": self._average and (self._average.net, self._average.steps.item())}

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        """In format 1, the trainer has been built already, and its bookmark has one head and one output."""
        is_format_1 = "parts" not in state
        if not is_format_1:
            Trainer.__init__(self, **state["parts"])
        if self._average:
            self._average.net, self._average.steps[:] = state["average"]
        self.epochs = state["epochs"]
        self.history = state.get("history", self.history)
        if state.get("bookmark"):
            job, sums, outputs = state["bookmark"]
            if is_format_1:
                sums, outputs = [sums], [] if outputs is None else [outputs]
            self.bookmark = Bookmark(job, tuple(Sums(*each) for each in sums), outputs)


def _check_function(function: Any, expected: str) -> None:
    if function is not None and not callable(function):
        raise ValueError(f"{expected}, got {function!r}")


def _unchangeable(members: Any) -> Any:
    """A change in place would have no effect, so it must fail."""
    if isinstance(members, Mapping):
        return MappingProxyType(dict(members))
    return tuple(members) if isinstance(members, list) else members


def _without_none(members: Any) -> Any:
    return {key: value for key, value in members.items() if value is not None} if isinstance(members, dict) else members


def _stopping_rule(rule: int | EarlyStopping | None, history: History) -> EarlyStopping | None:
    if rule is None or rule is False:
        return None
    rule = rule if isinstance(rule, EarlyStopping) else EarlyStopping() if rule is True else EarlyStopping(rule)
    if rule.monitor not in history:
        needs_validation = f"{rule.monitor}".startswith("val_") and "val_loss" not in history
        hint = "pass validation=" if needs_validation else f"there are {list(history)}"
        raise ValueError(f"early stopping watches {rule.monitor!r}, which this fit does not measure: {hint}")
    return rule
