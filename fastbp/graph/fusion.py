"""Joins connected element-wise nodes of one shape, so that their intermediate values never leave the registers.

A group stays open until something outside it reads one of its values, and takes its place in the graph just before.
"""

from collections.abc import Sequence

from fastbp.graph.ops.elementwise import Activate, ElementwiseOp, Fused, Hadamard
from fastbp.graph.ops.outside import StartSection
from fastbp.graph.values import Node, Value, count_readers

# One call takes only so many arguments, and a long expression is slow to compile.
MOST_ARRAYS = 10
MOST_NUMBERS = 24
MOST_MEMBERS = 48


def is_number(value: Value) -> bool:
    return value.constant is not None and value.size == 1


class _Fuser:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._readers = count_readers(nodes)
        self._open: dict[Value, list[Node]] = {}  # the group that makes each value
        self._reading: dict[Value, list[Node]] = {}  # the last group that has read each value
        self.done: list[Node] = []

    def _fused(self, members: list[Node]) -> Node:
        inner_readers = count_readers(members)
        made = [value for node in members for value in node.outputs]
        inputs = [value for value in inner_readers if value not in made]
        outputs = [value for value in made if self._readers[value] > inner_readers[value]]
        return Node(Fused(members), tuple(inputs), tuple(outputs), members[0].label)

    def _fits(self, members: list[Node]) -> bool:
        node = self._fused(members)
        constants = sum(map(is_number, node.inputs))
        settings = 2 * sum(len(member.outputs) for member in members if isinstance(member.op, Activate | Hadamard))
        arrays = len(node.inputs) - constants + len(node.outputs)
        return arrays <= MOST_ARRAYS and constants + settings <= MOST_NUMBERS and len(members) <= MOST_MEMBERS

    def _is_open(self, group: list[Node]) -> bool:
        return self._open.get(group[0].outputs[0]) is group

    def _close(self, group: list[Node]) -> None:
        if self._is_open(group):
            self.done.append(self._fused(group))
            for node in group:
                for value in node.outputs:
                    del self._open[value]

    def close_all(self) -> None:
        while self._open:
            self._close(next(iter(self._open.values())))

    def add(self, node: Node) -> None:
        makers = [self._open[value] for value in node.inputs if value in self._open]
        if isinstance(node.op, ElementwiseOp):
            fellows = [self._reading[value] for value in node.inputs if value in self._reading]
            self._join(node, makers, fellows)
            return
        for group in makers:
            self._close(group)
        if isinstance(node.op, StartSection):
            self.close_all()
        self.done.append(node)

    def _join(self, node: Node, makers: list[list[Node]], fellows: list[list[Node]]) -> None:
        """`fellows` read what the node reads, so together they would fetch it once."""
        members, result = [node], node.outputs[0]
        seen: list[list[Node]] = []
        for group in (*makers, *fellows):
            if any(group is other for other in seen) or not self._is_open(group):
                continue
            seen.append(group)
            own = group[0].outputs[0]
            if (own.shape, own.is_batch) == (result.shape, result.is_batch) and self._fits(group + members):
                members = group + members
            elif any(group is maker for maker in makers):
                self._close(group)
        for member in members:
            self._open.update(dict.fromkeys(member.outputs, members))
            self._reading.update((value, members) for value in member.inputs if not is_number(value))


def fuse_elementwise(nodes: Sequence[Node], kept: Sequence[Value]) -> list[Node]:
    """The kept values must have been stored."""
    fuser = _Fuser(nodes)
    for node in nodes:
        fuser.add(node)
    fuser.close_all()
    return fuser.done
