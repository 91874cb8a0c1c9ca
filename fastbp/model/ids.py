"""Which inputs serve as indices or ids, so that they can stay whole numbers and be checked before anything runs."""

import numpy as np

from fastbp.graph.ops.shapes import Slice, TakeAlong, Transpose, View
from fastbp.graph.ops.tables import LookUp
from fastbp.graph.values import Graph, Op, Value, pruned

REARRANGING = View | Slice | Transpose


def only_indices(graph: Graph) -> set[Value]:
    """The inputs that are read only as indices or ids, perhaps through changes of shape."""
    indices: set[Value] = set()
    numbers = set(graph.outputs)
    for op, inputs, outputs, _ in reversed(graph.nodes):
        if isinstance(op, REARRANGING):
            indices.update(inputs if outputs[0] in indices else ())
            numbers.update(inputs if outputs[0] in numbers else ())
        elif isinstance(op, TakeAlong | LookUp):
            numbers.add(inputs[0])
            indices.add(inputs[1])
        else:
            numbers.update(inputs)
    return (indices - numbers).intersection(graph.inputs)


def _rearranged(op: Op, sample: np.ndarray, result: Value) -> np.ndarray:
    if isinstance(op, Slice):
        sample = sample[np.ix_(*op.spans(sample.shape))]
    return sample.transpose(op.axes) if isinstance(op, Transpose) else sample.reshape(result.shape)


def id_limits(graph: Graph) -> dict[Value, np.ndarray]:
    """For each input that holds ids: the rows of the smallest table that each element is looked up in, or infinity."""
    nodes = pruned(graph.nodes, graph.outputs)
    makers = {node.outputs[0]: node for node in nodes if isinstance(node.op, REARRANGING)}
    limits: dict[Value, np.ndarray] = {}
    for table, source in (node.inputs for node in nodes if isinstance(node.op, LookUp)):
        way = []
        while source in makers:
            way.append(makers[source])
            source = way[-1].inputs[0]
        if source in graph.inputs:
            places = np.arange(source.size).reshape(source.shape)
            for node in reversed(way):
                places = _rearranged(node.op, places, node.outputs[0])
            own = limits.setdefault(source, np.full(source.size, np.inf))
            own[places] = np.minimum(own[places], table.shape[0])
    return limits
