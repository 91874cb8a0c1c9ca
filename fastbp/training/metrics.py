"""Adds up the loss and the metrics of one pass over a dataset."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastbp.parts import name_of
from fastbp.training.loss import Loss

Metric = str | Callable[[np.ndarray, np.ndarray], float]
Metrics = Metric | Sequence[Metric] | Mapping[str, Metric]


def named_metrics(metrics: Metrics) -> dict[str, Metric]:
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    pairs = (
        metrics.items()
        if isinstance(metrics, Mapping)
        else [(m if isinstance(m, str) else name_of(m), m) for m in metrics]
    )
    named: dict[str, Metric] = {}
    for name, metric in pairs:
        if not (callable(metric) or metric == "accuracy"):
            raise ValueError(f'a metric must be "accuracy" or a function (output, y) -> float, got {metric!r}')
        if name in named or name == "loss" or name.startswith("val_"):
            raise ValueError(f"the name {name!r} is taken: pass the metrics as a dict with names of your own")
        named[name] = metric
    return named


class Tally:
    """Accuracy is counted as it goes. A user's metric sees all outputs at once, so that it need not be a mean."""

    def __init__(self, loss: Loss, metrics: Mapping[str, Metric]) -> None:
        self._loss, self.metrics = loss, metrics
        self._total = self._weight = 0.0
        self._hits = self._tries = 0
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def loss(self) -> float:
        return self._total / self._weight if self._weight else 0.0

    def add_losses(self, losses: Sequence[float]) -> None:
        """Each step's mean loss and total weight. They are added in turn, so the length of runs changes no bit."""
        for mean, weight in zip(losses[::2], losses[1::2], strict=True):
            self._total += mean * weight
            self._weight += weight

    def add_outputs(self, outputs: np.ndarray, y: np.ndarray) -> None:
        if "accuracy" in self.metrics.values():
            hits = self._loss.hits(outputs, y)
            self._hits, self._tries = self._hits + int(hits.sum()), self._tries + hits.size
        if any(map(callable, self.metrics.values())):
            self._kept.append((outputs, y.copy()))

    def results(self) -> dict[str, float]:
        whole: list[Any] = [np.concatenate(arrays) for arrays in zip(*self._kept, strict=True)]
        values = {
            name: float(m(*whole)) if callable(m) else self._hits / self._tries for name, m in self.metrics.items()
        }
        return {"loss": self.loss, **values}
