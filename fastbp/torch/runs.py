"""A run: calls of a TorchDynamo graph that fastbp executes as one, in the place of the last."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fastbp.torch.drafts import Draft, Reading, Roles
from fastbp.torch.nodes import example, is_tensor, memories_of


def same_tensor(node: Node) -> Node | None:
    """The argument that it returns, as a call in place does."""
    return next(
        (source for source in node.all_input_nodes if is_tensor(node) and example(source) is example(node)), None
    )


class Run:
    """It gives only tensors with memory of their own. Their `views` are made again after it, and so stay views."""

    def __init__(self, nodes: Iterable[Node], roles: Roles) -> None:
        self.nodes, self.roles = sorted(nodes), roles
        inside = set(self.nodes)
        sources = dict.fromkeys(source for node in self.nodes for source in node.all_input_nodes)
        self.tensors = [source for source in sources if source not in inside and is_tensor(source)]
        self.inputs = [*self.tensors, *(source for source in sources if source not in inside and not is_tensor(source))]
        owners = self._owners()
        wanted = {node for node in self.nodes if not inside.issuperset(node.users)}
        for node in reversed(self.nodes):
            if node in wanted and node not in owners:
                wanted.update([original] if (original := same_tensor(node)) else node.all_input_nodes)
        self.outputs = [node for node in self.nodes if node in wanted and node in owners]
        self.views = [node for node in self.nodes if node in wanted and node not in owners]

    def _owners(self) -> set[Node]:
        """The nodes that give new memory. The members of a tuple count, if they are picked from it."""
        seen = memories_of(*self.inputs)
        owners = set()
        for node in self.nodes:
            if memories := memories_of(node) - seen:
                owners.add(node)
                seen |= memories if is_tensor(node) else set()
        return owners

    def read(self, arguments: Sequence[Any]) -> Reading:
        given: Mapping[Node, Any] = dict(zip(self.inputs, arguments, strict=True))
        draft = Draft(self.roles, given)
        for node in self.nodes:
            draft.take(node)
        return draft.finish(self.tensors, self.outputs)

    def eager(self) -> GraphModule:
        """The same calls, for PyTorch."""
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in self.inputs}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self.outputs])
        return GraphModule(torch.nn.Module(), graph)
