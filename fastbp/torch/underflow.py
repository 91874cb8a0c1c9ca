"""Finds the calls whose tiniest numbers matter.

The kernels flush subnormal numbers to zero. A sum or a gate would round them away in any case, but whoever gets a
probability may take its logarithm, in this graph or after it.
"""

from collections.abc import Mapping

from torch.fx import Node

from fastbp.torch.effects import Effects
from fastbp.torch.nodes import is_tensor, tensors_in

MAKERS = {"sigmoid", "_softmax", "softplus", "exp"}
LAYERS = {"convolution", "mm", "addmm", "bmm", "native_batch_norm", "native_layer_norm", "native_group_norm"}
SUMS = {"add", "sub", "rsub"}


def _absorbs(node: Node, operators: set[str], tiny: set[Node]) -> bool:
    operands = [*node.args, *node.kwargs.values()]
    others = [each for each in operands if not (isinstance(each, Node) and each in tiny)]
    is_gate = operators == {"mul"} and any(isinstance(other, Node) and is_tensor(other) for other in others)
    return bool(is_gate or operators & LAYERS or (operators and operators <= SUMS and others))


def exposed(effects: Mapping[Node, Effects]) -> set[Node]:
    """Logarithms, and the calls that make or pass on tiny numbers which may reach one, or leave the graph."""
    logarithms = {node for node, own in effects.items() if "log" in own.operators}
    tiny: set[Node] = set()
    for node, own in effects.items():
        passes_on = not tiny.isdisjoint(node.all_input_nodes) and not _absorbs(node, own.operators, tiny)
        if tensors_in(node) and (passes_on or own.operators & MAKERS):
            tiny.add(node)
    found = set(logarithms)
    for node in sorted(tiny, reverse=True):
        if any(user in found or user.op == "output" for user in node.users):
            found.add(node)
    return found
