"""Adds up the loss and the metrics of one pass over a dataset."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.rows import Stretch
from fastbp.data.structure import SINGLE
from fastbp.support.checks import one_of
from fastbp.support.components import name_of
from fastbp.training.base_loss import BaseLoss
from fastbp.training.datasets import Examples
from fastbp.training.measures import MEASURES
from fastbp.training.objective import Objective
from fastbp.training.outcomes import Outcomes, spread

Metric = str | Callable[..., float]
Metrics = Metric | Sequence[Metric] | Mapping[Any, Any]
HeadMetrics = Sequence[Mapping[str, Metric]]  # by name, for each head


def _named_metrics(metrics: Metrics) -> dict[str, Metric]:
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    pairs = (
        metrics.items()
        if isinstance(metrics, Mapping)
        else [(m if isinstance(m, str) else name_of(m), m) for m in metrics]
    )
    named: dict[str, Metric] = {}
    for name, metric in pairs:
        if not callable(metric):
            one_of(metric, "a metric, unless it is a function (output, y) -> float,", ("accuracy", *MEASURES))
        if name in named or name in ("loss", "lr") or name.startswith("val_"):
            raise ValueError(f"the name {name!r} is taken: pass the metrics as a dict with names of your own")
        named[name] = metric
    return named


def _applies(metric: Metric, loss: BaseLoss) -> bool:
    return callable(metric) or (metric == "accuracy" or MEASURES[metric].is_for_classes) == loss.takes_logits


def _sees_all_rows(metric: Metric) -> bool:
    return callable(metric) or (metric in MEASURES and not MEASURES[metric].add)


@contextmanager
def _naming(metric: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This came from the metric {metric!r}.")
        raise


def head_metrics(objective: Objective, metrics: Metrics) -> HeadMetrics:
    """With a loss for each output, a dict may go by the outputs' keys. Other metrics serve all, where they apply."""
    heads = objective.heads
    if isinstance(metrics, Mapping) and metrics and set(metrics) <= {head.key for head in heads}:
        found = [_named_metrics(metrics.get(head.key, ())) for head in heads]
    else:
        named, kinds = _named_metrics(metrics), {head.loss.takes_logits for head in heads}
        found = [
            {name: metric for name, metric in named.items() if len(kinds) == 1 or _applies(metric, head.loss)}
            for head in heads
        ]
    if len(heads[0].outputs) > 1 and (names := [metric for metric in found[0].values() if not callable(metric)]):
        raise ValueError(f"{names[0]} needs a loss on one output: for a loss on several, pass a function as the metric")
    for head, own in zip(heads, found, strict=True):
        if head.loss.takes_logits and (misfits := [each for each in own.values() if not _applies(each, head.loss)]):
            raise ValueError(f"{misfits[0]} is for regression: under {head.loss!r}, it would be measured on logits")
    return found


def with_accuracy(objective: Objective, metrics: HeadMetrics) -> HeadMetrics:
    pairs = zip(objective.heads, metrics, strict=True)
    return [{"accuracy": "accuracy", **own} if head.loss.takes_logits else own for head, own in pairs]


def result_names(objective: Objective, metrics: HeadMetrics) -> list[str]:
    pairs = zip(objective.heads, metrics, strict=True)
    names = [head.prefix + name for head, own in pairs for name in ("loss", *own)]
    return list(dict.fromkeys(["loss", *names]))


class Sums(NamedTuple):
    """Of one head."""

    rows: int = 0
    loss: float = 0.0  # each step's mean, times its weight
    weight: float = 0.0
    hits: float = 0.0  # right predictions, by their weights
    tries: float = 0.0
    measured: Mapping[str, np.ndarray] = MappingProxyType({})  # the sums of each of the `MEASURES` in use

    @property
    def mean(self) -> float:
        return self.loss / self.weight if self.weight else 0.0

    def with_losses(self, means: Sequence[float], weights: Sequence[float]) -> Sums:
        total, total_weight = self.loss, self.weight
        for mean, weight in zip(means, weights, strict=True):
            total += mean * weight
            total_weight += weight
        return self._replace(loss=total, weight=total_weight)

    def with_hits(self, is_right: np.ndarray, weights: np.ndarray | None) -> Sums:
        if weights is None:
            return self._replace(hits=self.hits + int(is_right.sum()), tries=self.tries + is_right.size)
        weights = spread(weights, is_right.shape)
        return self._replace(
            hits=_added_in_turn(self.hits, weights * is_right), tries=_added_in_turn(self.tries, weights)
        )


class Tally:
    """Metrics with names are counted as it goes, but for "auc". That and a user's function see all outputs at once.

    Everything is added in turn, so the length of runs changes no bit. To put `sums` back takes additions back.
    """

    def __init__(self, objective: Objective, metrics: HeadMetrics = ()) -> None:
        self._objective = objective
        self._metrics = metrics or [{}] * len(objective.heads)
        self.needs_outputs = any(self._metrics)
        self._keeps_outputs = any(_sees_all_rows(metric) for own in self._metrics for metric in own.values())
        self.sums = (Sums(),) * len(objective.heads)
        self._kept: dict[int, tuple[Sequence[np.ndarray], list[Outcomes]]] = {}  # by the number of rows before them
        self._structures = [(SINGLE, SINGLE)] * len(objective.heads)  # of each head's outputs and targets

    @property
    def rows(self) -> int:
        return self.sums[0].rows

    @property
    def loss(self) -> float:
        return self._objective.total([sums.mean for sums in self.sums])

    @property
    def kept_outputs(self) -> list[np.ndarray]:
        return [*map(np.concatenate, zip(*(outputs for outputs, _ in self._kept.values()), strict=True))]

    def add_losses(self, losses: Sequence[float]) -> None:
        """Each step's mean loss and total weight, head by head."""
        stride = 2 * len(self.sums)
        self.sums = tuple(
            s.with_losses(losses[2 * n :: stride], losses[2 * n + 1 :: stride]) for n, s in enumerate(self.sums)
        )

    def add_rows(self, examples: Examples, start: int, count: int, outputs: Sequence[np.ndarray]) -> None:
        """There are outputs if there are metrics."""
        sums = [own._replace(rows=own.rows + count) for own in self.sums]
        outcomes = self._outcomes(examples, start, self.rows, [output[:count] for output in outputs]) if outputs else []
        for number, own in enumerate(outcomes):
            loss, metrics = self._objective.heads[number].loss, self._metrics[number].values()
            if "accuracy" in metrics:
                sums[number] = sums[number].with_hits(own.hits(loss), own.weights)
            adders = {name: measure.add for name, measure in MEASURES.items() if name in metrics and measure.add}
            if adders and len((rows := own.scored(loss)).weights):
                measured = dict(sums[number].measured)
                for name, add in adders.items():
                    with _naming(name):
                        measured[name] = add(measured.get(name), rows)
                sums[number] = sums[number]._replace(measured=measured)
        self.sums = tuple(sums)

    def resume(self, sums: tuple[Sums, ...], examples: Examples, kept_outputs: Sequence[np.ndarray]) -> None:
        """Takes over from another tally of the same examples."""
        self.sums = sums
        if kept_outputs:
            start = self.rows - len(kept_outputs[0])
            self._outcomes(examples, start, start, kept_outputs)

    def _outcomes(
        self, examples: Examples, start: int, rows_before: int, outputs: Sequence[np.ndarray]
    ) -> list[Outcomes]:
        """Each head's, which it keeps if a metric will need them."""
        stretch = Stretch(start, len(outputs[0]), examples.order)
        pairs = list(zip(self._objective.heads, examples.targets, strict=True))
        outcomes = [Outcomes.of(head.loss, targets, stretch, head.own(outputs)) for head, targets in pairs]
        if self._keeps_outputs:
            model = examples.inputs.model
            self._structures = [
                (self._objective.layout(head, model).structure, t.form.layout.structure) for head, t in pairs
            ]
            self._kept[rows_before] = outputs, outcomes
        return outcomes

    def results(self) -> dict[str, float]:
        """A metric is NaN if nothing had any weight."""
        results = {"loss": self.loss}
        for number, (head, sums) in enumerate(zip(self._objective.heads, self.sums, strict=True)):
            pieces = [outcomes[number] for _, outcomes in self._kept.values()]
            joined = Outcomes.joined(pieces) if pieces else None
            results[f"{head.prefix}loss"] = sums.mean
            for name, metric in self._metrics[number].items():
                with _naming(head.prefix + name):
                    results[head.prefix + name] = self._result(metric, number, joined)
        return results

    def _result(self, metric: Metric, number: int, joined: Outcomes | None) -> float:
        sums = self.sums[number]
        if callable(metric):
            return joined.measured_by(metric, *self._structures[number]) if joined else math.nan
        if metric == "accuracy":
            return sums.hits / sums.tries if sums.tries else math.nan
        measure = MEASURES[metric]
        if not measure.add:
            return float(measure.result(joined.scored(self._objective.heads[number].loss))) if joined else math.nan
        return float(measure.result(sums.measured[metric])) if metric in sums.measured else math.nan


def _added_in_turn(total: float, terms: np.ndarray) -> float:
    return float(np.append(total, terms).cumsum()[-1])
