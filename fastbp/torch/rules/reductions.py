"""Sums, means, maxima and norms."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastbp.graph.numpy_calls import root
from fastbp.graph.ops.elementwise import Broadcast
from fastbp.graph.ops.shapes import Reduce, SumOverBatch
from fastbp.graph.symbolic import Symbolic, emit, real
from fastbp.layers.pooling import GlobalMaxPool
from fastbp.torch.held import MIXES_SAMPLES, Held, combine, require
from fastbp.torch.rules.arithmetic import divide, subtract, times
from fastbp.torch.rules.table import READER, RULES, calling, rule

type Dimensions = int | Sequence[int] | None


def _listed(x: Held, dims: Dimensions) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [dim % x.ndim for dim in listed] if x.ndim else []


def _over_batch(function: str, x: Symbolic) -> Symbolic:
    """The samples are counted as it runs, so that one plan serves many batch sizes."""
    require(function != "max" and not READER.get().keeps_layers, MIXES_SAMPLES)
    total = emit(SumOverBatch(x.value.shape), x)
    return total if function == "sum" else total / emit(SumOverBatch(()), emit(Broadcast((), True), 1))


def reduce(function: str, x: Held, dims: Dimensions = None, keepdim: bool = False, dtype: Any = None) -> Held:
    x, dims = x.whole(), _listed(x, dims)
    axes = x.axes()
    tensor = real(x.arranged(axes))
    if x.long(dims):
        tensor = emit(Reduce(function, tuple(axis for axis, dim in enumerate(axes) if dim in dims)), tensor)
    shape, sizes = (tuple(1 if dim in dims else size for dim, size in enumerate(each)) for each in (x.shape, x.sizes))
    y = replace(x, tensor=tensor, shape=shape, sizes=sizes)
    if x.batch_dim in dims:
        y = replace(y, tensor=_over_batch(function, tensor), batch_dim=None)
    return y if keepdim else y.reshaped([size for dim, size in enumerate(shape) if dim not in dims])


RULES.update(sum=partial(reduce, "sum"), mean=partial(reduce, "mean"), amax=partial(reduce, "max"))


@rule("amin")
def smallest(x: Held, dims: Dimensions = None, keepdim: bool = False) -> Held:
    return times(reduce("max", times(x, -1), dims, keepdim), -1)


@rule("max")
def first_largest(x: Held, dim: int | None = None, keepdim: bool = False) -> Held:
    """Along a dim, the first of equals gets the gradient, as in a pool."""
    if dim is None:
        return reduce("max", x)
    x, dim = x.whole(), x.dim(dim)
    place = x.order.index(dim)
    outer, inner = (math.prod(x.sizes[each] for each in side) for side in (x.order[:place], x.order[place + 1 :]))
    order = dim, *(each for each in x.order if each != dim)
    tensor = calling(GlobalMaxPool())(x.arranged(order, (x.sizes[dim], outer * inner)))
    shape, sizes = ((*each[:dim], 1, *each[dim + 1 :]) for each in (x.shape, x.sizes))
    return Held(tensor, shape, sizes, order, x.batch_dim).reshaped(READER.get().result[0].shape)


@rule("var_mean")
def variance_and_mean(
    x: Held, dims: Dimensions = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Held, Held]:
    count = math.prod(x.shape[dim] for dim in _listed(x, dims))
    freedom = count - (1 if correction is None else correction)
    require(freedom > 0, "it has too few terms")
    mean = reduce("mean", x, dims, keepdim=True)
    variance = times(reduce("mean", combine(np.square, subtract(x, mean)), dims, keepdim), count / freedom)
    return variance, mean.reshaped(variance.shape)


RULES["var"] = lambda *arguments, **options: variance_and_mean(*arguments, **options)[0]
RULES["std"] = lambda *arguments, **options: combine(root, variance_and_mean(*arguments, **options)[0])


@rule("linalg_vector_norm", "norm")
def norm(x: Held, order: float | None = 2, dims: Dimensions = None, keepdim: bool = False, dtype: Any = None) -> Held:
    require(order in (1, 2, None), "it is not the sum of magnitudes or the Euclidean norm")
    if order == 1:
        return reduce("sum", combine(np.absolute, x), dims, keepdim)
    return combine(root, reduce("sum", combine(np.square, x), dims, keepdim))


@rule("_weight_norm_interface")
def weight_norm(direction: Held, length: Held, dim: int = 0) -> Held:
    others = [other for other in range(direction.ndim) if other != dim]
    require(others, "it has one axis")
    return combine(np.multiply, direction, divide(length, norm(direction, 2, others, keepdim=True)))
