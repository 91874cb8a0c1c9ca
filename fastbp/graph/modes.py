"""A network's graph holds no mode. This writes out one pass of it: in training or in inference."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastbp.graph.many_axes import emit_with_few_axes
from fastbp.graph.ops.elementwise import Broadcast
from fastbp.graph.ops.norms import NormaliseBatch
from fastbp.graph.ops.randomness import Drop, DropTogether, Jitter, Noise, NoiseLike
from fastbp.graph.symbolic import Symbolic, current, emit, emit_all
from fastbp.graph.values import Graph, Value


class Mode(NamedTuple):
    is_training: bool
    fixed: Container[str] = ()  # the running statistics that stay as they are, even in training
    has_one_sample: bool = False


class Pass(NamedTuple):
    outputs: list[Symbolic]
    statistics: dict[str, Symbolic]  # the next values of the running statistics that move


def forward_pass(
    graph: Graph,
    inputs: Sequence[Symbolic],
    weights: Mapping[str, Symbolic],
    mode: Mode,
    next_stream: Callable[[], tuple[int, Symbolic]],
) -> Pass:
    """Adds the graph's nodes to the current builder, on these inputs and weights.

    `next_stream` gives a number that no other random op has, and the random state.
    """
    builder = current()
    names = {value: name for name, value in graph.weights.items()}
    tensors: dict[Value, Symbolic] = dict(zip(graph.inputs, inputs, strict=True))
    tensors.update((value, weights[name]) for value, name in names.items())
    statistics: dict[str, Symbolic] = {}

    def tensor_of(value: Value) -> Symbolic:
        return builder.wrap(value) if value.constant is not None else tensors[value]

    for op, node_inputs, node_outputs, builder.label in graph.nodes:
        operands = [*map(tensor_of, node_inputs)]
        if isinstance(op, Drop) and mode.is_training and op.p:
            stream, state = next_stream()
            results = [emit(Drop(op.p, stream), operands[0], state)]
        elif isinstance(op, DropTogether) and mode.is_training and op.p:
            stream, state = next_stream()
            shape = tuple(1 if axis in op.axes else size for axis, size in enumerate(node_inputs[0].shape))
            results = [operands[0] * emit(Drop(op.p, stream), emit(Broadcast(shape, True), 1), state)]
        elif isinstance(op, Jitter) and mode.is_training:
            stream, state = next_stream()
            results = [emit(replace(op, stream=stream), operands[0], state)]
        elif isinstance(op, Drop | DropTogether | Jitter):
            results = operands
        elif isinstance(op, NoiseLike) and mode.is_training:
            stream, state = next_stream()
            results = [emit(Noise(node_outputs[0], stream), state)]
        elif isinstance(op, NoiseLike):
            results = [emit(Broadcast(node_outputs[0].shape, node_outputs[0].is_batch), 0)]
        elif isinstance(op, NormaliseBatch):
            x, *_, mean, variance = node_inputs
            has_one_row = mode.has_one_sample and x.size == x.shape[-1]
            uses_batch = op.uses_batch and mode.is_training and names.get(mean) not in mode.fixed and not has_one_row
            results = emit_all(replace(op, uses_batch=uses_batch), *operands)
            if uses_batch and mean in names:  # a layer that is called again goes on from these
                tensors[mean] = statistics[names[mean]] = results[-2]
                tensors[variance] = statistics[names[variance]] = results[-1]
        else:
            results = emit_with_few_axes(op, *operands)
        tensors.update(zip(node_outputs, results, strict=False))
    return Pass([*map(tensor_of, graph.outputs)], statistics)
