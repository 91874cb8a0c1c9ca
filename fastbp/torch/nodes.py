"""What a node of a TorchDynamo graph tells about itself."""

from typing import Any

from torch.fx import Node


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else node.target.__name__


def is_in_place(node: Node) -> bool:
    name = name_of(node)
    by_position = name in ("relu", "silu", "elu", "leaky_relu", "dropout") and node.args[-1] is True
    by_position &= len(node.args) == {"relu": 2, "silu": 2, "dropout": 4}.get(name, 3)
    by_operator = name == "setitem" or (name.startswith("i") and getattr(node.target, "__module__", "") == "_operator")
    by_keyword = bool(node.kwargs.get("inplace") or node.kwargs.get("out"))
    return name.endswith("_") or by_position or by_operator or by_keyword
