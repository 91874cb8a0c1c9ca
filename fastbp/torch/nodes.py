"""What a node of a TorchDynamo graph tells about itself."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map

from fastbp.torch.held import require
from fastbp.torch.memory import Blank

SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor)


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else node.target.__name__


def title_of(node: Node) -> str:
    """The path of the module that made the call, as in `named_modules`, or else the node's own name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = re.findall(r"\w+", paths[-1]) if paths else []
    return ".".join(word for word in words[2:] if word != "_modules") or node.name


def module_of(node: Node) -> str:
    """Where its function is defined. Methods and built-in functions are PyTorch's."""
    return getattr(node.target, "__module__", None) or "torch"


def tensors_in(*nodes: Node) -> list[torch.Tensor]:
    """Examples of the tensors among their results."""
    return [value for value in tree_leaves([*map(example, nodes)]) if isinstance(value, torch.Tensor)]


def memory_of(tensor: torch.Tensor) -> int:
    """The same for an example and its views."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def memories_of(*nodes: Node) -> set[int]:
    return {*map(memory_of, tensors_in(*nodes))}


def stand_in(value: Any) -> Any:
    """A new tensor like this one, or a number, with the sizes that the graph was traced for."""

    def one(leaf: Any) -> Any:
        if isinstance(leaf, SYMBOLS):
            require(leaf.node.has_hint(), "a number depends on the data")
            return leaf.node.hint
        if isinstance(leaf, torch.Size):
            return torch.Size(map(one, leaf))
        if isinstance(leaf, Blank):
            return torch.empty_strided(leaf.shape, leaf.strides, dtype=leaf.dtype, device="cpu")
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return torch.empty_strided(one(leaf.shape), [*map(one, leaf.stride())], dtype=leaf.dtype, device=leaf.device)

    return tree_map(one, value, is_leaf=lambda leaf: isinstance(leaf, torch.Size | Blank))


def call(node: Node, value_of: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)
