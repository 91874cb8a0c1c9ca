"""Each op's kernel calls. A rule gets the op, the request and its inputs' tensors, and returns its outputs' tensors."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce, singledispatch
from typing import Any, NamedTuple

from fastbp.graph.ops import linear, norms, randomness, shapes, windows
from fastbp.graph.ops.outside import CallPython
from fastbp.graph.ops.tables import LookUp, TableGradient
from fastbp.graph.values import Op, Value
from fastbp.kernels import randomness as random_kernels
from fastbp.kernels import softmax
from fastbp.kernels.activations import Elementwise
from fastbp.kernels.batch_norm import PerChannel
from fastbp.lowering import (
    convolution,
    direct,
    group_norm,
    mixing,
    moving,
    pooled_gradient,
    pooling,
    reducing,
    resampling,
    sparse,
    tables,
)
from fastbp.lowering import norms as norm_passes
from fastbp.lowering.epilogues import Epilogue, scale_and_shift
from fastbp.lowering.shares import bias_gradient
from fastbp.lowering.strides import Strided
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Tensor

Results = Sequence[Tensor | None]


class Request(NamedTuple):
    plan: Plan
    outputs: Sequence[Value]
    are_read: Sequence[bool]  # an output that is not need not be made
    activation: Elementwise | None = None  # for the first output

    @property
    def shape(self) -> tuple[int, ...]:
        return self.outputs[0].shape

    def new(self, number: int = 0) -> Tensor:
        value = self.outputs[number]
        return self.plan.tensor(value.shape, value.kind.dtype(self.plan.dtype), value.is_batch)

    def new_tensors(self) -> list[Tensor]:
        return [self.new(number) for number in range(len(self.outputs))]

    def new_if_read(self) -> list[Tensor | None]:
        return [self.new(number) if is_read else None for number, is_read in enumerate(self.are_read)]


@singledispatch
def lower(op: Op, request: Request, *inputs: Any) -> Results:
    raise NotImplementedError(op)


@lower.register
def _(op: linear.Activated, request: Request, *inputs: Tensor) -> Results:
    return lower(op.op, request._replace(activation=op.f), *inputs)


@lower.register
def _(op: linear.Linear, request: Request, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Results:
    conv = op.geometry(x.shape, w.shape)
    epilogue = Epilogue(bias.data if bias else None, request.activation)
    if isinstance(x, sparse.SparseBatch):
        return [sparse.forward(request.plan, x, w.data, conv.filters, epilogue)]
    if op.is_adjoint:
        return [convolution.backward(request.plan, conv, x, w.data, epilogue, x, None, is_gradient=False)]
    return [convolution.forward(request.plan, conv, x, w.data, epilogue)]


@lower.register
def _(op: linear.LinearGradient, request: Request, delta: Tensor, x: Tensor, w: Tensor, *saved: Tensor) -> Results:
    plan, conv = request.plan, op.forward.geometry(x.shape, w.shape)
    wants_dx, wants_dw = request.are_read
    dw = request.new(1)
    target = dw.data if wants_dw else None
    epilogue = Epilogue(None, op.slope, *saved) if wants_dx else None
    if isinstance(x, sparse.SparseBatch):
        sparse.weight_gradient(plan, x, delta, dw.data)
        return None, dw
    if not op.forward.is_adjoint:
        return convolution.backward(plan, conv, delta, w.data, epilogue, x, target), dw
    with mixing.switched_off(plan):  # here x is the right operand, in which a fill value could go unnoticed
        convolution.backward(plan, conv, x, w.data, None, delta, target)
    return convolution.forward(plan, conv, delta, w.data, epilogue, is_gradient=True) if epilogue else None, dw


@lower.register
def _(
    op: linear.PooledFilterGradient, request: Request, delta: Tensor, winners: Tensor, x: Tensor, w: Tensor
) -> Results:
    dw, conv = request.new(), op.forward.geometry(x.shape, w.shape)
    pooled_gradient.weight_gradient(request.plan, conv, op.pool, x, delta, winners, dw.data)
    return [dw]


@lower.register
def _(op: shapes.SumOverBatch, request: Request, delta: Tensor) -> Results:
    total = request.new()
    bias_gradient(request.plan, delta.reshape((delta.size // total.size, total.size)), total.data)
    return [total]


@lower.register
def _(op: norms.NormaliseBatch, request: Request, x: Tensor, *weights: Tensor) -> Results:
    _, *kept = request.new_tensors()
    affine = norm_passes.batch_statistics(request.plan, op, x, weights, kept)
    y = scale_and_shift(request.plan, x, affine, request.activation) if request.are_read[0] else None
    return y, *kept


@lower.register
def _(op: norms.ScaleAndShift, request: Request, x: Tensor, *affine: Tensor) -> Results:
    return [scale_and_shift(request.plan, x, PerChannel(*(each.data for each in affine)), request.activation)]


@lower.register
def _(op: norms.NormaliseBatchGradient, request: Request, delta: Tensor, x: Tensor, *kept: Tensor) -> Results:
    results = request.new_if_read()
    norm_passes.normalise_batch_gradient(request.plan, op.uses_batch, delta, x, kept, results)
    return results


@lower.register
def _(op: norms.NormaliseRows, request: Request, x: Tensor, gamma: Tensor, beta: Tensor) -> Results:
    kept = request.new_tensors()[1:] if request.are_read[1] else []
    return norm_passes.normalise_rows(request.plan, op.eps, x, gamma, beta, kept), *kept


@lower.register
def _(op: norms.NormaliseRowsGradient, request: Request, *inputs: Tensor) -> Results:
    results = request.new_if_read()
    delta, unit, rescales, gamma = inputs
    norm_passes.normalise_rows_gradient(request.plan, delta, unit, rescales, gamma, results)
    return results


@lower.register
def _(op: norms.NormaliseGroups, request: Request, *inputs: Tensor) -> Results:
    results = request.new_tensors()
    group_norm.forward(request.plan, op, inputs, request.activation, results)
    return results


@lower.register
def _(op: norms.NormaliseGroupsGradient, request: Request, *inputs: Tensor) -> Results:
    results = request.new_tensors()
    group_norm.backward(request.plan, op.groups, inputs, results)
    return results


@lower.register
def _(op: LookUp, request: Request, table: Tensor, ids: Tensor) -> Results:
    return [tables.look_up(request.plan, table, ids, request.new())]


@lower.register
def _(op: TableGradient, request: Request, *inputs: Tensor) -> Results:
    return [tables.table_gradient(request.plan, op, inputs, request.new())]


ROW_KERNELS: dict[type[Op], Callable[..., None]] = {
    norms.ToProbabilities: softmax.softmax,
    norms.ToProbabilitiesGradient: softmax.softmax_backward,
    norms.ToLogProbabilities: softmax.log_softmax,
    norms.ToLogProbabilitiesGradient: softmax.log_softmax_backward,
}


@lower.register(reduce(operator.or_, ROW_KERNELS))
def _(op: Op, request: Request, *inputs: Tensor) -> Results:
    y = request.new()
    block = request.plan.pixels(y)
    block.call(ROW_KERNELS[type(op)], *map(block.of, (*inputs, y)), block.count, y.channels)
    return [y]


@lower.register
def _(op: windows.MaxPool, request: Request, x: Tensor) -> Results:
    winners = request.new_if_read()[1]
    return pooling.max_pool(request.plan, x, op.sliding.window(x.shape), winners, request.activation), winners


@lower.register
def _(op: windows.Resampling, request: Request, x: Tensor) -> Results:
    return [resampling.resample(request.plan, x, resampling.weights_of(op, x.shape))]


@lower.register
def _(op: windows.Patches, request: Request, x: Tensor) -> Results:
    return [direct.gather(request.plan, x, op.sliding.window(x.shape))]


@lower.register
def _(op: windows.Adjoint, request: Request, delta: Tensor, *places: Tensor) -> Results:
    plan = request.plan
    match op.forward:
        case windows.MaxPool(sliding=sliding):
            return [pooling.max_pool_backward(plan, delta, places[0], sliding.window(op.shape))]
        case windows.Resampling() as forward:
            weights = [along.transposed() for along in resampling.weights_of(forward, op.shape)]
            return [resampling.resample(plan, delta, weights)]
        case windows.Patches(sliding=sliding):
            dx = request.new()
            direct.scatter(plan, delta, sliding.window(op.shape), dx)
            return [dx]
        case shapes.Slice() as forward:
            return [moving.scattered(plan, delta, forward.spans(op.shape), op.shape)]
        case shapes.TakeAlong(axis=axis):
            return [moving.add_along(plan, delta, places[0], axis, request.new())]
    raise NotImplementedError(op)


@lower.register
def _(op: shapes.View, request: Request, x: Tensor) -> Results:
    return [x]


@lower.register
def _(op: shapes.Transpose, request: Request, x: Tensor) -> Results:
    strides = Strided.over(x, x.shape).strides
    return [moving.gathered(request.plan, Strided(x, tuple(strides[axis] for axis in op.axes)), request.shape)]


@lower.register
def _(op: shapes.Slice, request: Request, x: Tensor) -> Results:
    spans = op.spans(x.shape)
    return [moving.gathered(request.plan, Strided.sliced(x, spans), tuple(map(len, spans)))]


@lower.register
def _(op: shapes.Pad, request: Request, x: Tensor, filler: Tensor) -> Results:
    assert filler.constant is not None
    spans = op.interior().spans(request.shape)
    return [moving.scattered(request.plan, x, spans, request.shape, filler.constant.item())]


@lower.register
def _(op: shapes.Concatenate, request: Request, *pieces: Tensor) -> Results:
    return [moving.joined(request.plan, pieces, op.axis, request.shape)]


@lower.register
def _(op: shapes.TakeAlong, request: Request, x: Tensor, indices: Tensor) -> Results:
    return [moving.take_along(request.plan, x, indices, op.axis, request.new())]


@lower.register
def _(op: shapes.Reduce, request: Request, x: Tensor) -> Results:
    return [reducing.reduce(request.plan, x, op.function, op.axes)]


@lower.register
def _(op: randomness.Drop, request: Request, x: Tensor, state: Tensor) -> Results:
    y = request.new()
    block = request.plan.elements(y)
    position = block.sample * y.size + block.first
    block.call(random_kernels.dropout, block.of(x), block.of(y), op.p, state.data, op.stream, position, block.count)
    return [y]


@lower.register
def _(op: randomness.Noise, request: Request, state: Tensor) -> Results:
    y = request.new()
    block = request.plan.elements(y)
    position = block.sample * y.size + block.first
    block.call(random_kernels.noise, block.of(y), state.data, op.stream, position, block.count)
    return [y]


@lower.register
def _(op: randomness.Jitter, request: Request, x: Tensor, state: Tensor) -> Results:
    y, block = request.new(), request.plan.rows(1, x.size)
    sizes = math.prod(x.shape[: op.axis]), x.shape[op.axis], math.prod(x.shape[op.axis + 1 :])
    moves = random_kernels.Moves(*sizes, op.flips, op.reach, -1 if op.is_adjoint else 1)
    samples = block.sample + block.first, block.count
    block.call(random_kernels.jitter, block.of(x), block.of(y), moves, state.data, op.stream, *samples)
    return [y]


@lower.register
def _(op: CallPython, request: Request, *inputs: Tensor) -> Results:
    results = request.new_tensors()
    request.plan.python(op.function, inputs, results)
    return results
