"""Keeps the numbers that vary between a graph's calls from cutting its runs, or from being planned for one by one."""

import operator

import torch
from torch.fx import Graph, Node

from fastbp.torch.nodes import example, is_tensor, name_of

ARITHMETIC = {getattr(operator, f"{prefix}{name}") for name in ("add", "sub", "mul", "truediv") for prefix in ("", "i")}


def _take_sizes_from_inputs(graph: Graph) -> None:
    """Then `x.view(x.size(0), -1)` does not count as a second use of x."""
    symbols = {str(example(n)): n for n in graph.find_nodes(op="placeholder") if isinstance(example(n), torch.SymInt)}
    for node in list(reversed(graph.nodes)):
        if node.op.startswith("call") and (name_of(node) == "size" or node.target in (operator.getitem, getattr)):
            if isinstance(example(node), torch.SymInt) and str(example(node)) in symbols:
                node.replace_all_uses_with(symbols[str(example(node))])
            if not node.users and not is_tensor(node):
                graph.erase_node(node)


def _pass_as_tensors(graph: Graph, node: Node) -> None:
    """For a factor that a schedule changes, as in `alpha * x`."""
    result = example(node)
    for number in (each for each in node.all_input_nodes if isinstance(example(each), torch.SymFloat | torch.SymInt)):
        with graph.inserting_before(node):
            tensor = graph.call_function(torch.scalar_tensor, (number,), {"dtype": result.dtype, "device": "cpu"})
        tensor.meta["example_value"] = result.new_empty(())
        tensor.meta["is_number"] = True
        node.replace_input_with(number, tensor)


def simplify_numbers(graph: Graph) -> None:
    _take_sizes_from_inputs(graph)
    for node in list(graph.nodes):
        if node.target in ARITHMETIC and is_tensor(node) and example(node).dtype in (torch.float32, torch.float64):
            _pass_as_tensors(graph, node)
