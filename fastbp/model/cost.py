"""Roughly, the work in a graph's forward pass, by which its threads and its plans' batch sizes are chosen."""

from fastbp.graph.ops.linear import Linear
from fastbp.graph.values import Graph
from fastbp.runtime.sizing import ELEMENT_WORK, WEIGHT_WORK, Cost


def cost_of(graph: Graph) -> Cost:
    per_sample = 0
    for op, inputs, (output, *_), _ in graph.nodes:
        if isinstance(op, Linear):
            per_sample += output.size // output.shape[-1] * inputs[1].size
        per_sample += ELEMENT_WORK * output.size * output.is_batch
    return Cost(per_sample, WEIGHT_WORK * sum(value.size for value in graph.weights.values()))
