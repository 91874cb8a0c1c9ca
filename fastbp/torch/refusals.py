"""The calls of a graph that must stay in PyTorch, whatever their operators are."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node

from fastbp.torch import transforms, underflow
from fastbp.torch.effects import Effects
from fastbp.torch.nodes import example, is_tensor, memories_of, tensors_in
from fastbp.torch.reading import NO_RULE


def _is_plain(tensor: torch.Tensor) -> bool:
    """Or else its memory may not hold its values."""
    return type(tensor) is FakeTensor and not tensor.is_neg() and tensor.layout == torch.strided


def _acts_unseen(node: Node, effects: Effects) -> bool:
    """Whether it makes a tensor without any operator, or is `.data`, which functionalisation overlooks."""
    is_new = is_tensor(node) and not any(example(node) is tensor for tensor in tensors_in(*node.all_input_nodes))
    return (is_new and not effects.operators) or node.target is torch._C._autograd._get_data_attr


def refusals_in(graph: Graph, calls: Mapping[Node, Effects]) -> dict[Node, str]:
    """Each with its reason."""
    if transforms.occur_in(graph):
        return dict.fromkeys(calls, "its graph holds a function transform, or forward-mode derivatives")
    tiny = underflow.exposed(calls)
    reshaped = set().union(*(effects.reshaped for effects in calls.values()))
    statistics = set().union(*(effects.statistics for effects in calls.values()))
    aliases = Counter(memory for node in graph.nodes for memory in memories_of(node))
    found = {}
    for node, effects in calls.items():
        touched = memories_of(node, *node.all_input_nodes)
        is_norm = "native_batch_norm" in effects.operators
        tests = {
            "it is a number that varies": "is_number" in node.meta,
            "it cannot be traced without data": effects.is_opaque,
            "it is not on plain, dense CPU tensors": not all(map(_is_plain, tensors_in(node, *node.all_input_nodes))),
            "one of its tensors is reshaped in place": touched & reshaped,  # its example has only the last shape
            NO_RULE: _acts_unseen(node, effects),
            "it reads running statistics that change": touched & statistics and not is_norm,
            "its statistics have views": any(aliases[memory] > 1 for memory in effects.statistics),
            "a tiny number could reach a logarithm, and fastbp would flush it to 0": node in tiny,
        }
        if reason := next(filter(tests.get, tests), None):
            found[node] = reason
    return found
