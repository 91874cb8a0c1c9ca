"""What a node of a TorchDynamo graph tells about itself."""

from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else node.target.__name__


def module_of(node: Node) -> str:
    """Where its function is defined. Methods and built-in functions are PyTorch's."""
    return getattr(node.target, "__module__", None) or "torch"


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Examples of the tensors among its arguments."""
    values = tree_leaves([example(argument) for argument in node.all_input_nodes])
    return [value for value in values if isinstance(value, torch.Tensor)]
