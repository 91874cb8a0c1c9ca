"""The metrics that have names, with scikit-learn's results. All but "auc" keep only a few sums for each column.

Rows are added in turn, so the length of runs changes no bit.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

TOP = 5


class Scored(NamedTuple):
    """The samples or pixels that have any weight."""

    outputs: np.ndarray  # (rows, columns)
    targets: np.ndarray  # the same, or (rows,) labels
    weights: np.ndarray
    has_separate_classes: bool  # each column is a yes or a no

    @property
    def labels(self) -> np.ndarray:
        return self.targets.astype(np.int64) if self.targets.ndim == 1 else self.targets.argmax(axis=-1)

    @property
    def errors(self) -> np.ndarray:
        if self.targets.ndim == 1:
            raise ValueError(f"it needs targets of the outputs' shape, with {self.outputs.shape[1]} columns")
        return self.outputs.astype(np.float64) - self.targets


class Measure(NamedTuple):
    """`add` gives new sums, of (kinds, columns), from those so far or None. Without it, `result` sees all the rows."""

    add: Callable[[np.ndarray | None, Scored], np.ndarray] | None
    result: Callable[..., float]
    is_for_classes: bool = True
    rises: bool = True  # as the model gets better


def _added(sums: np.ndarray | None, rows: Scored, *terms: np.ndarray) -> np.ndarray:
    """Each of the terms is (rows, columns). The first kind of sum is that of the weights."""
    weighted = np.stack(np.broadcast_arrays(1.0, *terms), axis=1) * rows.weights[:, None, None]
    weighted[0] += 0 if sums is None else sums
    return weighted.cumsum(axis=0)[-1]


def _add_spread(sums: np.ndarray | None, rows: Scored) -> np.ndarray:
    """Targets count from the first, which is kept as the last kind, so that a large mean costs no digits."""
    errors, origin = rows.errors, rows.targets[0].astype(np.float64) if sums is None else sums[-1]
    distances = rows.targets - origin
    return np.vstack([_added(None if sums is None else sums[:-1], rows, errors**2, distances, distances**2), origin])


def _r2(sums: np.ndarray) -> float:
    weight, residual, distance, squares, _ = sums
    spread = squares - distance**2 / weight
    return np.where(spread > 0, 1 - residual / np.where(spread > 0, spread, 1), residual == 0).mean()


def _add_decisions(sums: np.ndarray | None, rows: Scored) -> np.ndarray:
    """For each class: whether it counts, its hits, and its predictions plus its true cases."""
    if rows.has_separate_classes:
        is_predicted, is_true = rows.outputs > 0, rows.targets > 0.5
        return _added(sums, rows, is_predicted & is_true, is_predicted.astype(float) + is_true)
    sums = np.zeros((3, rows.outputs.shape[1])) if sums is None else sums.copy()
    predicted, actual = rows.outputs.argmax(axis=-1), rows.labels
    np.add.at(sums[1], actual, rows.weights * (predicted == actual))
    np.add.at(sums[2], np.stack([predicted, actual], axis=1).ravel(), rows.weights.repeat(2))
    sums[0] = sums[2]  # a class that is neither present nor predicted is left out
    return sums


def _macro(counts: np.ndarray, numerators: np.ndarray, denominators: np.ndarray) -> float:
    return (numerators / np.where(denominators > 0, denominators, 1))[counts > 0].mean()


def _add_top(sums: np.ndarray | None, rows: Scored) -> np.ndarray:
    """Among equal outputs, the later class ranks higher."""
    if rows.has_separate_classes:
        raise ValueError("top5 needs classes that exclude one another")
    labels = rows.labels[:, None]
    own, is_later = np.take_along_axis(rows.outputs, labels, 1), np.arange(rows.outputs.shape[1]) > labels
    ranks = ((rows.outputs > own) | ((rows.outputs == own) & is_later)).sum(axis=1, keepdims=True)
    return _added(sums, rows, ranks < TOP)


def _area(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a positive scores above a negative, with ties as halves. NaN unless there are both."""
    _, ranks = np.unique(scores, return_inverse=True)
    positives, negatives = (np.bincount(ranks, weights * kind) for kind in (is_positive, ~is_positive))
    pairs = positives.sum() * negatives.sum()
    return (positives * (negatives.cumsum() - negatives / 2)).sum() / pairs if pairs else math.nan


def _auc(rows: Scored) -> float:
    """Each class against the rest, as a mean over those that have both kinds of rows."""
    scores = rows.outputs.astype(np.float64)
    if rows.has_separate_classes:
        truths = rows.targets > 0.5
    else:
        scores = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        truths = rows.labels[:, None] == np.arange(scores.shape[1])
    areas = [_area(*pair, rows.weights) for pair in zip(scores.T, truths.T, strict=True)]
    known = [area for area in areas if not math.isnan(area)]
    return sum(known) / len(known) if known else math.nan


def _add_absolute(sums: np.ndarray | None, rows: Scored) -> np.ndarray:
    return _added(sums, rows, abs(rows.errors))


def _add_squares(sums: np.ndarray | None, rows: Scored) -> np.ndarray:
    return _added(sums, rows, rows.errors**2)


def _means(sums: np.ndarray) -> np.ndarray:
    return sums[1] / sums[0]


def _f1(sums: np.ndarray) -> float:
    counts, hits, cases = sums
    return _macro(counts, 2 * hits, cases)


def _iou(sums: np.ndarray) -> float:
    counts, hits, cases = sums
    return _macro(counts, hits, cases - hits)


MEASURES = {
    "mae": Measure(_add_absolute, lambda sums: _means(sums).mean(), is_for_classes=False, rises=False),
    "rmse": Measure(_add_squares, lambda sums: np.sqrt(_means(sums)).mean(), is_for_classes=False, rises=False),
    "r2": Measure(_add_spread, _r2, is_for_classes=False),
    "f1": Measure(_add_decisions, _f1),
    "iou": Measure(_add_decisions, _iou),
    "top5": Measure(_add_top, lambda sums: _means(sums).mean()),
    "auc": Measure(None, _auc),
}
