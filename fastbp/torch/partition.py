"""Finds the runs of a TorchDynamo graph, in one walk through its calls.

A call joins the open runs whose results it takes, or starts one. A run is closed once PyTorch needs its results, or
could notice that it has been put off.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from fastbp.torch.drafts import Blamed, Draft, Roles
from fastbp.torch.effects import Effects, rehearse
from fastbp.torch.held import Unsupported, require
from fastbp.torch.nodes import SYMBOLS, call, example, is_tensor, memories_of, tensors_in
from fastbp.torch.numbers import simplify_numbers
from fastbp.torch.refusals import refusals_in
from fastbp.torch.runs import Run

AUTOCAST_CALLS = torch.amp._enter_autocast, torch.amp._exit_autocast
HARMLESS_CALLS = torch._C._log_api_usage_once, torch._assert, torch._check


def _needs_gradient(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(node))


def _may_change_mode(node: Node, effects: Effects) -> bool:
    """As `no_grad` and `autocast` do, whose calls neither give nor write anything."""
    gives_something = tensors_in(node) or isinstance(example(node), (*SYMBOLS, torch.Size))
    return not (gives_something or effects.written or node.target in HARMLESS_CALLS)


def _weights_among(nodes: Iterable[Node]) -> set[Node]:
    """Parameters, buffers, and what follows from them alone."""
    found: set[Node] = set()
    for node in nodes:
        sources = [source for source in node.all_input_nodes if tensors_in(source)]
        is_buffer = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        if isinstance(example(node), torch.nn.Parameter) or is_buffer or (sources and found.issuperset(sources)):
            found.add(node)
    return found


@dataclass(eq=False)
class _OpenRun:
    roles: Roles
    draft: Draft
    nodes: set[Node] = field(default_factory=set)
    read: set[int] = field(default_factory=set)  # memories
    made: set[int] = field(default_factory=set)
    statistics: set[int] = field(default_factory=set)
    computes: bool = False
    needs_gradient: bool = False

    def take(self, node: Node, effects: Effects) -> None:
        sources = node.all_input_nodes
        require(effects.written <= self.made, "it overwrites a tensor that something else may read")
        require(all(s in self.nodes or is_tensor(s) or not tensors_in(s) for s in sources), "it picks from a list")
        computes = self.draft.take(node)
        self.nodes.add(node)
        self.read |= memories_of(*sources)
        self.made |= memories_of(node) - self.read
        self.statistics |= effects.statistics
        self.computes |= computes
        self.needs_gradient |= _needs_gradient(node)


class Partition:
    """`runs` go to fastbp. `reasons` tells why each other call stays in PyTorch."""

    def __init__(self, graph: Graph) -> None:
        simplify_numbers(graph)
        self._calls = [node for node in graph.nodes if node.op.startswith("call")]
        self._examples = {node: example(node) for node in graph.nodes}
        self._weights = _weights_among(graph.nodes)
        self._returned = memories_of(*filter(_needs_gradient, graph.output_node().all_input_nodes))
        self._effects = {node: rehearse(node) for node in self._in_their_modes()}
        self._refusals = refusals_in(graph, self._effects)
        refused = -1
        while refused < len(self._refusals):  # closing a run may show that it cannot give one of its results
            refused = len(self._refusals)
            self._walk()

    def _in_their_modes(self) -> Iterable[Node]:
        """The calls, each under the autocast that it will run under."""
        entered: dict[Node, object] = {}
        for node in self._calls:
            yield node
            if node.target in AUTOCAST_CALLS:
                entered[node] = call(node, entered.__getitem__)

    def _walk(self) -> None:
        self.runs: list[Run] = []
        self.reasons: dict[Node, str] = {}
        self._open: list[_OpenRun] = []
        for node in self._in_their_modes():
            try:
                require(node not in self._refusals, self._refusals.get(node, ""))
                self._place(node)
            except Unsupported as reason:
                self.reasons[node] = str(reason)
                changes_mode = _may_change_mode(node, self._effects[node])
                self._close([run for run in self._open if changes_mode or self._is_affected(run, node)])
        self._close(self._open)
        self.runs.sort(key=lambda run: run.nodes[-1])

    def _feeds(self, run: _OpenRun, node: Node) -> bool:
        return not run.nodes.isdisjoint(node.all_input_nodes)

    def _is_affected(self, run: _OpenRun, node: Node) -> bool:
        """Whether the run must come before the call."""
        effects = self._effects[node]
        is_overwritten = (effects.written | effects.statistics) & run.read
        return bool(self._feeds(run, node) or is_overwritten or run.statistics & memories_of(*node.all_input_nodes))

    def _may_join(self, run: _OpenRun, node: Node) -> bool:
        """Autograd sees a run as one node, so nobody may need to tell its paths apart."""
        sources = [source for source in node.all_input_nodes if source in run.nodes]
        uses_returned = memories_of(*sources) & run.made & (self._returned - memories_of(node))
        is_second_graph = run.needs_gradient and _needs_gradient(node) and not any(map(_needs_gradient, sources))
        return bool(sources) and not (is_second_graph or (uses_returned and _needs_gradient(node)))

    def _place(self, node: Node) -> None:
        self._close([run for run in self._open if self._is_affected(run, node) and not self._may_join(run, node)])
        feeding = [run for run in self._open if self._feeds(run, node)]
        if feeding:
            try:
                return self._join(node, feeding)
            except Unsupported:
                self._close(feeding)
        require(tensors_in(node), "it gives no tensor")
        reasons = []
        for roles in self._possible_roles(node):
            try:
                return self._open.append(self._start(roles, [node]))
            except Unsupported as reason:
                reasons.append(reason)
        raise reasons[0]

    def _start(self, roles: Roles, nodes: Iterable[Node]) -> _OpenRun:
        run = _OpenRun(roles, Draft(roles, self._examples))
        for node in nodes:
            run.take(node, self._effects[node])
        return run

    def _possible_roles(self, node: Node) -> list[Roles]:
        """Any tensor that is no parameter or buffer may be a batch. If that fails, only the first or the last is."""
        tensors = [each for each in node.all_input_nodes if is_tensor(each) and each not in self._weights]
        tensors = [each for each in tensors if example(each).ndim]
        if len(tensors) < 2:
            return [Roles(next(iter(tensors), None), self._weights)]
        widest = max(tensors, key=lambda each: (example(each).ndim, str(example(each).shape[0]) != "1"))
        alone = [Roles(each, self._weights | (set(tensors) - {each})) for each in (tensors[0], tensors[-1])]
        return [Roles(widest, self._weights), *alone]

    def _join(self, node: Node, feeding: Sequence[_OpenRun]) -> None:
        """The others are read again, within the one that has got furthest."""
        main = max(feeding, key=lambda run: (run.roles.leader is not None, run.computes, len(run.nodes)))
        others = [run for run in feeding if run is not main]
        nodes = [*sorted(itertools.chain(*(run.nodes for run in others))), node]
        if main.roles.leader is None and (roles := self._roles_beside(main, node)).leader:
            joined = self._start(roles, [*sorted(main.nodes), *nodes])
        else:
            joined, before = main, (set(main.nodes), main.computes)
            try:
                for each in nodes:
                    main.take(each, self._effects[each])
            except Unsupported:
                main.nodes, main.computes = before
                raise
        self._open = [*(run for run in self._open if run not in feeding), joined]

    def _roles_beside(self, run: _OpenRun, node: Node) -> Roles:
        """For a run that has only had weights so far."""
        outside = [each for each in node.all_input_nodes if each not in run.nodes and each not in self._weights]
        return Roles(next((each for each in outside if is_tensor(each) and example(each).ndim), None), self._weights)

    def _close(self, runs: Sequence[_OpenRun]) -> None:
        self._open = [run for run in self._open if run not in runs]
        for each in runs:
            run = Run(each.nodes, each.roles)
            try:
                require(each.computes and run.outputs, "there is nothing to compute on a batch beside it")
                run.read([*map(example, run.inputs)])
                self.runs.append(run)
            except Blamed as reason:
                self._refusals[reason.node] = str(reason)
            except Unsupported as reason:
                self.reasons |= dict.fromkeys(run.nodes, str(reason))
