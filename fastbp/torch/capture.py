"""Looks at a model as `torch.compile` sees it: to explain what runs where, or to convert it whole."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node

import fastbp as fb
from fastbp.model.definition import Definition
from fastbp.model.model import Model
from fastbp.torch.nodes import example, name_of
from fastbp.torch.partition import Partition, assemble


class Placement(NamedTuple):
    node: str
    operation: str
    runs_on: str  # "fastbp" or "PyTorch"
    reason: str


class Explanation(list[Placement]):
    """A model's operations, in order."""

    def __repr__(self) -> str:
        width = max((len(placement.node) for placement in self), default=0)
        return "\n".join(f"{p.node:{width}}  {p.operation:20} {p.runs_on:8} {p.reason}" for p in self)


def _is_bookkeeping(node: Node) -> bool:
    """Sizes, and batch norm's count of batches."""
    return not (isinstance(example(node), torch.Tensor) and (node.users or example(node).is_floating_point()))


def _capture(model: Callable[..., Any], inputs: tuple[Any, ...], see: Callable[[GraphModule, list[Any]], None]) -> None:
    """Runs the model once, and shows each graph with its inputs to `see`."""

    def backend(module: GraphModule, values: list[Any]) -> Callable[..., Any]:
        see(module, values)
        module.recompile()
        return module.forward

    def call(*inputs: Any) -> Any:
        return model(*inputs)

    call.__code__ = call.__code__.replace()  # a new code object, so that Dynamo has nothing cached or counted for it
    with torch.random.fork_rng(devices=[]):
        torch.compile(call, backend=backend, dynamic=False)(*inputs)


def explain(model: Callable[..., Any], *example_inputs: Any) -> Explanation:
    """Which operations `backend="fastbp"` takes, and why it leaves the others. The model does not change."""
    explanation, runs = Explanation(), [0]

    def see(module: GraphModule, _: list[Any]) -> None:
        partition = Partition(module.graph)
        numbers = {node: number for number, run in enumerate(partition.runs, runs[0] + 1) for node in run.nodes}
        runs[0] += len(partition.runs)
        for node in module.graph.nodes:
            if node in numbers:
                explanation.append(Placement(node.name, name_of(node), "fastbp", f"in fused run {numbers[node]}"))
            elif node in partition.reasons and not _is_bookkeeping(node):
                explanation.append(Placement(node.name, name_of(node), "PyTorch", f"because {partition.reasons[node]}"))

    _capture(copy.deepcopy(model), example_inputs, see)
    return explanation


def _as_weight(parameter: torch.Tensor) -> np.ndarray:
    """(out, in, …) → (…, in, out)"""
    array = parameter.numpy(force=True)
    return array if array.ndim == 1 else np.moveaxis(array, (0, 1), (-1, -2))


def from_torch(module: torch.nn.Module, example_input: torch.Tensor) -> fb.Network:
    """A network with the module's layers and weights, which takes and gives channels last.

    The module is read in training mode, so that dropout and batch norm carry over. It does not change.
    """
    if not isinstance(example_input, torch.Tensor):
        raise ValueError(f"from_torch takes a module of one input, and one tensor, got {type(example_input).__name__}")
    networks: list[fb.Network] = []
    problems: list[str] = []
    graphs: list[GraphModule] = []
    batch = torch.cat([example_input[:1]] * 2).detach()  # batch norm cannot train on one sample

    def see(graph: GraphModule, values: list[Any]) -> None:
        graphs.append(graph)
        partition = Partition(graph.graph, converts=True)
        given = dict(zip(graph.graph.find_nodes(op="placeholder"), values, strict=True))
        problems.extend(
            f"{name_of(n)}, because {why}" for n, why in partition.reasons.items() if not _is_bookkeeping(n)
        )
        for run in partition.runs if not problems else ():
            tensors: dict[str, Node] = {}
            layers = assemble(run.units, tensors)
            outputs = graph.graph.output_node().all_input_nodes
            is_whole = given.get(run.units[0].source) is batch and outputs == [run.units[-1].node]
            if is_whole and all(node in given for node in tensors.values()):
                if len(set(tensors.values())) < len(tensors):
                    problems.append("a weight that two layers share")
                net = fb.Network.blank(Model(Definition.chain(layers, run.sample_shape(batch.shape))), run.dtype)
                net.load_state_dict({name: _as_weight(given[node]) for name, node in tensors.items()})
                net.engine.arrays.random_state[0] = int(torch.initial_seed() % 2**62)
                networks.append(net)

    _capture(copy.deepcopy(module).train(), (batch,), see)
    if problems or len(networks) != 1 or len(graphs) != 1:
        raise ValueError(
            f"cannot convert {'; '.join(problems) or 'a module that is not one chain of layers in one layout'}"
        )
    return networks[0]
