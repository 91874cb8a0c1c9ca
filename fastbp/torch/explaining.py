"""Tells which operations of a model the backend takes, and why it leaves the others."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from fastbp.torch.nodes import example, is_tensor, name_of
from fastbp.torch.partition import Partition


class Placement(NamedTuple):
    node: str
    operation: str
    runs_on: str  # "fastbp" or "PyTorch"
    reason: str


class Explanation(list[Placement]):
    """A model's operations, in order. It prints each reason once, with a count."""

    def __repr__(self) -> str:
        if not self:
            return "PyTorch's compiler handed fastbp no operations"
        runs = [placement.reason for placement in self if placement.runs_on == "fastbp"]
        lines = [f"fastbp runs {len(runs)} of {len(self)} operations, fused into {len(set(runs))}"]
        left = [placement for placement in self if placement.runs_on != "fastbp"]
        for reason, count in Counter(placement.reason for placement in left).most_common():
            names = ", ".join(dict.fromkeys(each.operation for each in left if each.reason == reason))
            lines.append(f"PyTorch runs {count} ({names}), {reason}")
        return "\n".join(lines)


def _is_bookkeeping(node: Node) -> bool:
    """Sizes, and batch norm's count of batches."""
    return not (is_tensor(node) and (node.users or example(node).is_floating_point())) or "is_number" in node.meta


def explain(model: Callable[..., Any], *example_inputs: Any) -> Explanation:
    """Which operations `backend="fastbp"` takes, and why it leaves the others. The model does not change."""
    explanation, runs = Explanation(), [0]

    def backend(module: GraphModule, _: Any) -> Callable[..., Any]:
        partition = Partition(module.graph)
        numbers = {node: number for number, run in enumerate(partition.runs, runs[0] + 1) for node in run.nodes}
        runs[0] += len(partition.runs)
        for node in module.graph.nodes:
            if node in numbers:
                explanation.append(Placement(node.name, name_of(node), "fastbp", f"in fused run {numbers[node]}"))
            elif node in partition.reasons and not _is_bookkeeping(node):
                explanation.append(Placement(node.name, name_of(node), "PyTorch", f"because {partition.reasons[node]}"))
        module.recompile()
        return module.forward

    twin = copy.deepcopy(model)

    def call(*inputs: Any) -> Any:
        return twin(*inputs)

    call.__code__ = call.__code__.replace()  # a new code object, so that Dynamo has nothing cached or counted for it
    with torch.random.fork_rng(devices=[]):
        torch.compile(call, backend=backend, dynamic=False)(*example_inputs)
    return explanation
