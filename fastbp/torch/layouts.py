"""Chooses the channel axis for operations that work with either, so that runs are long and move little."""

from torch.fx import Node

from fastbp.torch.nodes import example
from fastbp.torch.operations import CHANNELS_FIRST, CHANNELS_LAST, Operation


def _has_positions(node: Node) -> bool:
    """Without them, the two layouts are one."""
    return example(node).ndim > 2


def choose(operations: dict[Node, Operation], default: str | None) -> dict[Node, str]:
    """An operation goes with those before it, else with those after it, else with `default` or its memory."""
    chosen: dict[Node, str] = {}
    for node, operation in operations.items():
        for_strides = None if example(node).is_contiguous() else CHANNELS_FIRST
        earlier = next((chosen[x] for x in operation.inputs if x in chosen and _has_positions(x)), None)
        if channels := operation.channels or for_strides or earlier:
            chosen[node] = channels
    for node, operation in reversed(operations.items()):
        later = next((chosen[user] for user in node.users if user in chosen and _has_positions(node)), None)
        in_memory = CHANNELS_LAST if example(operation.inputs[0]).is_contiguous() else CHANNELS_FIRST
        chosen.setdefault(node, later or default or in_memory)
    return chosen
