"""Losses. PyTorch makes the others, such as the cross-entropy, from these and plainer operators."""

from typing import Any

import numpy as np

from fastbp.graph.ops.shapes import TakeAlong
from fastbp.graph.symbolic import emit
from fastbp.torch.held import Held, combine, require
from fastbp.torch.rules.arithmetic import divide, minus_log_sigmoid, times
from fastbp.torch.rules.reductions import reduce
from fastbp.torch.rules.table import rule

NONE, MEAN, SUM = range(3)  # PyTorch's reductions


def _reduced(terms: Held, reduction: int) -> Held:
    return terms if reduction == NONE else reduce("mean" if reduction == MEAN else "sum", terms)


@rule("mse_loss")
def squared_error(x: Held, y: Held, reduction: int = MEAN) -> Held:
    return _reduced(combine(lambda a, b: (a - b) ** 2, x, y), reduction)


@rule("huber_loss")
def huber(x: Held, y: Held, reduction: int = MEAN, delta: float = 1) -> Held:
    def terms(a: Any, b: Any) -> Any:
        gap = abs(a - b)
        near = np.minimum(gap, delta)
        return near * (gap - near / 2)

    return _reduced(combine(terms, x, y), reduction)


@rule("smooth_l1_loss")
def smooth_absolute_error(x: Held, y: Held, reduction: int = MEAN, beta: float = 1) -> Held:
    require(beta > 0, "it is not smooth")
    return times(huber(x, y, reduction, beta), 1 / beta)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy(
    z: Held, y: Held, weight: Held | None = None, pos_weight: Held | None = None, reduction: int = MEAN
) -> Held:
    def terms(z: Any, y: Any, weight: Any, pos_weight: Any) -> Any:
        surprise = minus_log_sigmoid(z)
        loss = (1 - y) * z + (surprise if pos_weight is None else surprise * ((pos_weight - 1) * y + 1))
        return loss if weight is None else loss * weight

    return _reduced(combine(terms, z, y, weight, pos_weight), reduction)


@rule("nll_loss_forward", "nll_loss2d_forward")
def negative_log_likelihood(x: Held, labels: Held, weight: Held | None, reduction: int, ignore_index: int) -> Held:
    require(x.ndim > 1, "it has no batch of samples")
    shape, classes = labels.shape, x.shape[1]
    labels = labels.reshaped((shape[0], 1, *shape[1:]))
    counts = combine(np.not_equal, labels, ignore_index)
    # A negative label must be out of range, and not count from the end.
    places = combine(lambda label, counts: np.where(counts, np.where(label < 0, classes, label), 0), labels, counts)

    def at_places(scores: Held) -> Held:
        scores = scores.as_batch_like(places).whole()
        require(scores.batch_dim == places.batch_dim, "its labels are not a batch")
        order = *(dim for dim in scores.axes() if dim != 1), 1
        indices = places.as_batch_like(scores).whole().arranged(order)
        return scores.holding(emit(TakeAlong(len(order) - 1), scores.arranged(order), indices), order)

    weights = at_places(weight.reshaped((classes, *[1] * (x.ndim - 2))).expanded(x.shape)) if weight else 1
    terms = combine(lambda score, w, counts: np.where(counts, -score * w, 0), at_places(x), weights, counts)
    if reduction != MEAN:
        return _reduced(terms.reshaped(shape), reduction)
    return divide(reduce("sum", terms), reduce("sum", combine(np.where, counts, weights, 0)))
