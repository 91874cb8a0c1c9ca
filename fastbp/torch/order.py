"""Which calls may wait. A run executes in the place of its last call, so all its other calls move down to there."""

from collections.abc import Collection, Iterable
from itertools import pairwise

import torch
from torch.fx import Node

from fastbp.torch.effects import Effects
from fastbp.torch.nodes import example, tensors_of


def is_barrier(node: Node, effects: Effects) -> bool:
    """Whether nothing may move past this call of PyTorch's, since it may change a tensor or PyTorch's mode."""
    result, arguments = example(node), tensors_of(node)
    if arguments and all(tensor.dtype == torch.int64 for tensor in arguments):  # such as batch norm's count of batches
        return False
    gives_its_argument = any(result is tensor for tensor in arguments)  # as `detach_` does, which writes no memory
    return bool(effects.written) or gives_its_argument or result is None or not node.users


def _memory(tensor: torch.Tensor) -> int | None:
    """The same for a tensor and its views."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


class StatisticsOrder:
    """Batch norm updates its running statistics in place, so the calls that use them must stay in order."""

    def __init__(self, calls: Iterable[Node], statistics: Iterable[Node]) -> None:
        users: dict[int | None, list[Node]] = {_memory(example(node)): [] for node in statistics}
        for call in calls:
            for memory in users.keys() & map(_memory, tensors_of(call)):
                users[memory].append(call)
        self._next_user: dict[Node, Node] = {}
        for in_order in users.values():
            for call, later in pairwise(in_order):
                self._next_user[call] = min(later, self._next_user.get(call, later))

    def allows(self, calls: Collection[Node]) -> bool:
        """Whether these calls can all run in the place of the last."""
        last = max(calls)
        return all(last < self._next_user[call] for call in calls if call in self._next_user)
