"""Finds the runs of a graph that are fastbp networks: one tensor in, one out, and branches that nest."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node

from fastbp.graph.values import Shape
from fastbp.layers.base import Layer
from fastbp.torch import layouts, transforms, underflow
from fastbp.torch.effects import rehearse
from fastbp.torch.nodes import example, name_of, tensors_of
from fastbp.torch.operations import CHANNELS_FIRST, Operation, Unsupported, read, require
from fastbp.torch.order import StatisticsOrder, is_barrier


@dataclass
class Unit:
    """One layer: an operation, or a join with the branches that lead to it from `source`."""

    node: Node
    operation: Operation
    source: Node
    branches: list[list[Unit]]

    @property
    def nodes(self) -> list[Node]:
        return [*(node for branch in self.branches for unit in branch for node in unit.nodes), self.node]


def _nodes_of(units: list[Unit]) -> list[Node]:
    return [node for unit in units for node in unit.nodes]


@dataclass
class FusedRun:
    units: list[Unit]
    input_channels: str
    output_channels: str

    @property
    def nodes(self) -> list[Node]:
        return _nodes_of(self.units)

    def sample_shape(self, batch_shape: Shape) -> Shape:
        """One sample of an input, with the channels last."""
        return (*batch_shape[2:], batch_shape[1]) if self.input_channels == CHANNELS_FIRST else tuple(batch_shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if example(self.units[0].source).dtype == torch.float32 else np.float64)


def assemble(units: list[Unit], tensors: dict[str, Node], prefix: str = "") -> list[Layer]:
    """The units' layers. `tensors` gets the node of each of their arrays, by its name in the network."""
    layers: list[Layer] = []
    for unit in units:
        layer: Any = unit.operation.layer
        position = f"{prefix}{len(layers)}"
        if unit.branches:
            names = layer(*[[]] * len(unit.branches)).branches()
            branches = zip(names, unit.branches, strict=True)
            layer = layer(*(assemble(branch, tensors, f"{position}.{name}.") for name, branch in branches))
        if layer:
            layers.append(layer)
            tensors.update({f"{position}.{key}": node for key, node in unit.operation.tensors.items() if node})
    return layers


def _forget_sizes(graph: Graph) -> None:
    """Takes sizes from the graph's inputs, so that `x.view(x.size(0), -1)` does not count as a second use of x."""
    symbols = {
        str(example(n)): n for n in graph.nodes if n.op == "placeholder" and isinstance(example(n), torch.SymInt)
    }
    for node in list(reversed(graph.nodes)):
        if node.op.startswith("call") and (name_of(node) == "size" or node.target in (operator.getitem, getattr)):
            if isinstance(example(node), torch.SymInt) and str(example(node)) in symbols:
                node.replace_all_uses_with(symbols[str(example(node))])
            if not node.users and not isinstance(example(node), torch.Tensor):
                graph.erase_node(node)


class Partition:
    """`runs` are the networks. `reasons` tells why each other call stays in PyTorch.

    If it `converts` a whole module, the channels are PyTorch's second axis unless an operation says otherwise.
    """

    def __init__(self, graph: Graph, converts: bool = False) -> None:
        _forget_sizes(graph)
        self.reasons: dict[Node, str] = {}
        self._units: dict[Node, Unit] = {}
        self._era: dict[Node, int] = {}  # the number of barriers before each call
        calls = [node for node in graph.nodes if node.op.startswith("call")]
        self._effects = {node: rehearse(node) for node in calls}
        if transforms.occur_in(graph):
            self.reasons = dict.fromkeys(calls, "its graph holds a function transform, or forward-mode derivatives")
        operations = self._read([node for node in calls if node not in self.reasons])
        for node in () if converts else underflow.exposed(operations):
            self.reasons[node] = "its result may be subnormal, which fastbp would flush to 0"
            del operations[node]
        self._order = StatisticsOrder(calls, [node for each in operations.values() for node in each.statistics])
        self._channels = layouts.choose(operations, CHANNELS_FIRST if converts else None)
        era = 0
        for node in calls:
            self._era[node] = era
            if node in operations:
                with self._noting_refusal(node):
                    self._units[node] = self._unit(node, operations[node])
            era += node in self.reasons and is_barrier(node, self._effects[node])
        self.runs = list(self._runs_from_last(converts))[::-1]

    def _read(self, calls: list[Node]) -> dict[Node, Operation]:
        # An example shows the shape that its tensor has at the end of the graph.
        reshaped = {id(tensor) for effects in self._effects.values() for tensor in effects.reshaped}
        operations = {}
        for node in calls:
            with self._noting_refusal(node):
                tensors = example(node), *tensors_of(node)
                require(reshaped.isdisjoint(map(id, tensors)), "one of its tensors is reshaped in place")
                operations[node] = read(node)
        return operations

    def _is_in_place(self, node: Node) -> bool:
        return node in self._effects and bool(self._effects[node].written)

    @contextmanager
    def _noting_refusal(self, node: Node) -> Iterator[None]:
        try:
            yield
        except Unsupported as reason:
            self.reasons[node] = str(reason)

    def _runs_from_last(self, keeps_views: bool) -> Iterator[FusedRun]:
        taken: set[Node] = set()
        for node in (node for node in reversed(self._units) if node not in taken):
            run = self._run_ending_at(node)
            taken.update(run.nodes)
            if keeps_views or not all(unit.operation.is_view for unit in run.units):
                yield run
            else:
                self.reasons |= dict.fromkeys(run.nodes, "it is a view, with nothing to compute")

    def _can_follow(self, earlier: Node, later: Node) -> bool:
        """Whether a run can go on from one call to the next."""
        if earlier not in self._units or self._era[earlier] != self._era[later]:
            return False
        return example(earlier).ndim == 2 or self._channels[earlier] == self._channels[later]

    def _spine(self, node: Node, join: Node) -> list[Node]:
        """The node, its unit's source, that one's source, and so on."""
        spine, later = [node], join
        while self._can_follow(spine[-1], later):
            later = spine[-1]
            spine.append(self._units[later].source)
        return spine

    def _unit(self, node: Node, operation: Operation) -> Unit:
        first, output, has_channels_first = operation.inputs[0], example(node), self._channels[node] == CHANNELS_FIRST
        # Later views rely on the strides that PyTorch would have given.
        has_usual_strides = output.is_contiguous() or (has_channels_first and output.movedim(1, -1).is_contiguous())
        require(has_usual_strides, "its output has unusual strides")
        if operation.if_last and not has_channels_first:
            operation.layer = operation.if_last
        if self._is_in_place(node):
            require(self._is_private(first), "it overwrites a tensor that something else may read")
        if operation.is_view:
            aliases = [*node.users, *first.users]
            is_shared = len(first.users) > 1 or len(node.users) > 1 or first not in self._units
            is_written = any(map(self._is_in_place, aliases))
            require(not (is_shared and is_written), "its view is overwritten")
        if len(operation.inputs) == 1:
            return Unit(node, operation, first, [])
        spines = [self._spine(x, node) for x in operation.inputs]
        fork = next((candidate for candidate in spines[0] if all(candidate in spine for spine in spines)), None)
        if fork is None:
            raise Unsupported("its operands do not branch from one tensor within fastbp")
        branches = [[self._units[step] for step in reversed(spine[: spine.index(fork)])] for spine in spines]
        unit = Unit(node, operation, fork, branches)
        inside = unit.nodes
        require(len(set(inside)) == len(inside), "its branches do not nest")
        require(all(set(n.users) <= set(inside) for n in inside[:-1]), "a tensor in its branches is used elsewhere")
        require(self._is_self_contained([unit]), "a tensor in its branches is used as a weight")
        require(self._order.allows(inside), "its branches use running statistics that another call uses meanwhile")
        channel_axes = {self._channels[user] for user in fork.users if user in inside}
        require(example(fork).ndim == 2 or len(channel_axes) == 1, "its branches differ in layout")
        return unit

    def _is_private(self, node: Node) -> bool:
        """Whether one call alone can see this tensor's memory."""
        unit = self._units.get(node)
        if not unit or len(node.users) > 1:
            return False
        return not (unit.operation.is_view or self._is_in_place(node)) or self._is_private(unit.operation.inputs[0])

    def _is_self_contained(self, units: list[Unit]) -> bool:
        """No result of these units is a weight of theirs."""
        tensors: dict[str, Node] = {}
        assemble(units, tensors)
        return set(_nodes_of(units)).isdisjoint(tensors.values())

    def _entry(self, unit: Unit) -> Node:
        """A call in the unit that reads its source."""
        return next(node for node in unit.nodes if unit.source in node.all_input_nodes)

    def _run_ending_at(self, node: Node) -> FusedRun:
        units = [self._units[node]]
        while self._can_follow(source := units[0].source, self._entry(units[0])):
            longer = [self._units[source], *units]
            if not (set(source.users) <= set(units[0].nodes) and self._is_self_contained(longer)):
                break
            if not self._order.allows(_nodes_of(longer)):
                break
            units = longer
        return FusedRun(units, self._channels[self._entry(units[0])], self._channels[node])
