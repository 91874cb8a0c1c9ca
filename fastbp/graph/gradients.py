"""The gradient of a graph is more of the graph: a table of rules, and one walk in reverse that adds up their results.

A rule gets the op, δ for its first output, its inputs and its outputs. It returns the gradient of each input, or None.
What nothing needs is pruned later, so a rule need not ask.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

from fastbp.graph.ops import linear, norms, shapes, windows
from fastbp.graph.ops.elementwise import Activate, Apply, Broadcast, Hadamard, StopGradient
from fastbp.graph.ops.outside import CallPython
from fastbp.graph.ops.randomness import Drop, Jitter
from fastbp.graph.ops.tables import LookUp, TableGradient
from fastbp.graph.symbolic import Symbolic, current, emit, emit_all
from fastbp.graph.values import Kind, Node, Op, Value

Tensors = Sequence[Symbolic]
Gradients = Iterable[Any]


def _share_of_larger(delta: Any, a: Any, b: Any) -> Any:
    """Equal operands share the gradient, as in PyTorch."""
    return np.where(a < b, 0, np.where(a == b, delta / 2, delta))


def _of_power(delta: Any, y: Any, base: Any, exponent: Any) -> Gradients:
    yield np.where(exponent == 0, 0, delta * exponent * base ** (exponent - 1))
    yield np.where((base == 0) & (exponent >= 0), 0, delta * y * np.log(base))


def _of_clip(delta: Any, y: Any, x: Any, low: Any, high: Any) -> Gradients:
    yield np.where((x >= low) & (x <= high), delta, 0)
    yield np.where((x < low) & (low < high), delta, 0)
    yield np.where((x > high) | (high < low), delta, 0)


# From δ, the result y and the operands.
OF_FUNCTION: dict[str, Callable[..., Gradients]] = {
    "absolute": lambda delta, y, x: [delta * np.sign(x)],
    "add": lambda delta, y, a, b: [delta, delta],
    "clip": _of_clip,
    "cos": lambda delta, y, x: [-delta * np.sin(x)],
    "divide": lambda delta, y, a, b: [delta / b, -delta * (y / b)],
    "epsilon": lambda delta, y, x: [emit(Apply("epsilon"), delta)],
    "exp": lambda delta, y, x: [delta * y],
    "expm1": lambda delta, y, x: [delta * (y + 1)],
    "log": lambda delta, y, x: [delta / x],
    "log1p": lambda delta, y, x: [delta / (x + 1)],
    "maximum": lambda delta, y, a, b: [_share_of_larger(delta, a, b), _share_of_larger(delta, b, a)],
    "minimum": lambda delta, y, a, b: [_share_of_larger(delta, b, a), _share_of_larger(delta, a, b)],
    "multiply": lambda delta, y, a, b: [delta * b, delta * a],
    "negative": lambda delta, y, x: [-delta],
    "power": _of_power,
    "real": lambda delta, y, x: [delta],
    "sign": lambda delta, y, x: [emit(Broadcast(x.value.shape, x.value.is_batch), 0)],
    "sin": lambda delta, y, x: [delta * np.cos(x)],
    "sqrt": lambda delta, y, x: [delta / (2 * y)],
    "subtract": lambda delta, y, a, b: [delta, -delta],
    "tanh": lambda delta, y, x: [delta * (1 - y * y)],
    "where": lambda delta, y, mask, a, b: [None, np.where(mask, delta, 0), np.where(mask, 0, delta)],
}


@singledispatch
def rule(op: Op, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    """For ops that only move and add up their first input."""
    return [emit(windows.Adjoint(op, inputs[0].value.shape), delta, *outputs[1:])]


@rule.register
def _(op: Apply, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return OF_FUNCTION[op.function](delta, outputs[0], *inputs)


@rule.register
def _(op: Broadcast, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return [delta]


@rule.register
def _(op: Activate, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    value, slope, _ = outputs
    return [emit(Hadamard(op.f.saved_slope), delta, value if op.f.saves_output else slope)]


@rule.register
def _(op: linear.Linear, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    x, w, *_ = inputs
    db = emit(shapes.SumOverBatch(delta.shape[-1:]), delta)
    return *emit_all(linear.LinearGradient(op), delta, x, w), db


@rule.register
def _(op: norms.NormaliseBatch, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    _, centre, scale, _, rescale, *_ = outputs
    return emit_all(norms.NormaliseBatchGradient(op.uses_batch), delta, inputs[0], centre, scale, rescale)


@rule.register
def _(op: norms.NormaliseRows, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return emit_all(norms.NormaliseRowsGradient(), delta, *outputs[1:], inputs[1])


@rule.register
def _(op: norms.ToProbabilities, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return [emit(norms.ToProbabilitiesGradient(), delta, outputs[0])]


@rule.register
def _(op: norms.ToLogProbabilities, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return [emit(norms.ToLogProbabilitiesGradient(), delta, outputs[0])]


@rule.register
def _(op: norms.NormaliseGroups, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return emit_all(norms.NormaliseGroupsGradient(op.groups), delta, *inputs[:2], *outputs[1:])


@rule.register
def _(op: LookUp, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    table, ids = inputs
    return [emit(TableGradient(op, table.shape), delta, ids)]


@rule.register
def _(op: windows.Adjoint, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return [emit(shapes.View(inputs[0].value.shape), emit(op.forward, delta))]


@rule.register
def _(op: Jitter, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return [emit(replace(op, is_adjoint=True), delta, inputs[1])]


@rule.register
def _(op: Drop, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return [emit(op, delta, inputs[1])]


@rule.register
def _(op: CallPython, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    assert op.gradient
    return emit_all(CallPython(op.name, op.gradient, [x.value for x in inputs]), delta, *inputs)


@rule.register
def _(op: shapes.View, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return [emit(shapes.View(inputs[0].value.shape), delta)]


@rule.register
def _(op: shapes.Transpose, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return [emit(shapes.Transpose(tuple(np.argsort(op.axes).tolist())), delta)]


@rule.register
def _(op: shapes.Pad, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return [emit(op.interior(), delta)]


@rule.register
def _(op: shapes.Concatenate, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    bounds = itertools.accumulate((x.value.shape[op.axis] for x in inputs), initial=0)
    leading = [slice(None)] * (op.axis + delta.value.is_batch)
    return [delta[(*leading, slice(start, stop))] for start, stop in itertools.pairwise(bounds)]


@rule.register
def _(op: shapes.Reduce, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    x, y = inputs[0], outputs[0]
    with_axes = shapes.View(tuple(1 if axis in op.axes else size for axis, size in enumerate(x.value.shape)))
    delta = emit(with_axes, delta)
    if op.function == "max":
        is_largest = (x == emit(with_axes, y)).astype(float)
        return [delta / emit(shapes.Reduce("sum", op.axes, keeps_axes=True), is_largest) * is_largest]
    spread = emit(Broadcast(x.value.shape, x.value.is_batch), delta)
    return [spread if op.function == "sum" else spread * (y.value.size / x.value.size)]


@rule.register
def _(op: shapes.SumOverBatch, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    return [emit(Broadcast(inputs[0].value.shape, True), delta)]


@rule.register
def _(op: shapes.TakeAlong, delta: Symbolic, inputs: Tensors, outputs: Tensors) -> Gradients:
    x, indices = inputs
    return [emit(windows.Adjoint(op, op.spread_shape(x.value.shape, delta.value.shape)), delta, indices)]


def _unbroadcast(delta: Symbolic, x: Value) -> Symbolic:
    """Sums over the axes along which x was broadcast."""
    shape = delta.value.shape
    if (shape, delta.value.is_batch) == (x.shape, x.is_batch):
        return delta
    aligned = (1,) * (len(shape) - len(x.shape)) + x.shape
    axes = [axis for axis, size in enumerate(shape) if aligned[axis] < size]
    sums_batch = delta.value.is_batch and not x.is_batch
    if sums_batch and x.size > 1:  # column sums take the leading axes along
        first_kept = next(axis for axis, size in enumerate(aligned) if size > 1)
        axes = [axis for axis in axes if axis > first_kept]
    if axes:
        delta = emit(shapes.Reduce("sum", tuple(axes)), delta)
    return emit(shapes.SumOverBatch(x.shape) if sums_batch else shapes.View(x.shape), delta)


def _carriers(node: Node) -> Sequence[Value]:
    """The inputs that get a gradient from its first output."""
    op, inputs, outputs, _ = node
    if not outputs or outputs[0].kind is not Kind.REAL or isinstance(op, StopGradient):
        return ()
    return inputs[:1] if isinstance(op, shapes.TakeAlong | LookUp) else inputs


def _dependants(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Value]:
    """The values through which a gradient can reach any of the sources."""
    found = {value for value in sources if value.kind is Kind.REAL}
    for node in nodes:
        if not found.isdisjoint(_carriers(node)):
            found.add(node.outputs[0])
    return found


def origins(nodes: Sequence[Node], y: Value) -> set[Value]:
    """The values that a gradient of y reaches."""
    found = {y}
    for node in reversed(nodes):
        if not found.isdisjoint(node.outputs[:1]):
            found.update(_carriers(node))
    return found


def differentiate(
    nodes: Sequence[Node], seeds: Iterable[tuple[Symbolic, Symbolic]], wanted: Mapping[Any, Symbolic]
) -> dict[Any, Symbolic]:
    """Adds the nodes for Σ δ·∂y/∂x, over the seeds (y, δ). Returns that for each wanted x which it reaches."""
    builder = current()
    needed = _dependants(nodes, [x.value for x in wanted.values()])
    totals: dict[Value, Symbolic] = {}

    def add(x: Value, gradient: Symbolic | None) -> None:
        if gradient is not None and x in needed:
            gradient = _unbroadcast(gradient, x)
            totals[x] = totals[x] + gradient if x in totals else gradient

    for y, delta in seeds:
        add(y.value, delta)
    for op, inputs, outputs, label in reversed(nodes):
        if outputs and outputs[0] in totals and not needed.isdisjoint(inputs):
            builder.label = label._replace(direction="backward")
            gradients = rule(op, totals[outputs[0]], [*map(builder.wrap, inputs)], [*map(builder.wrap, outputs)])
            for x, gradient in zip(inputs, gradients, strict=False):
                add(x, gradient)
    return {key: totals[x.value] for key, x in wanted.items() if x.value in totals}
