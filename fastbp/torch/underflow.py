"""Finds the operations whose tiniest results matter.

The kernels flush subnormal numbers to zero. A layer with weights would round them away in any case, but whoever gets a
probability may take its logarithm, in this graph or after it.
"""

from torch.fx import Node

from fastbp.layers.activations import Sigmoid, Softmax, Softplus
from fastbp.torch.operations import Operation


def exposed(operations: dict[Node, Operation]) -> set[Node]:
    """The operations that make or pass on such numbers, where they may reach anything but a layer with weights."""
    tiny: list[Node] = []
    for node, operation in operations.items():
        passes_on = not operation.tensors and any(source in tiny for source in operation.inputs)
        if passes_on or isinstance(operation.layer, Sigmoid | Softmax | Softplus):
            tiny.append(node)
    found: set[Node] = set()
    for node in reversed(tiny):
        if any(user in found or user not in operations for user in node.users):
            found.add(node)
    return found
