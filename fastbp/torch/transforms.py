"""PyTorch's function transforms and forward-mode derivatives, which need operations that PyTorch can see into."""

import torch
from torch.autograd import forward_ad
from torch.fx import Graph

from fastbp.torch.nodes import module_of

_MODULES = "torch._C._functorch", "torch._functorch.predispatch"


def are_active() -> bool:
    """Dynamo may reuse a graph under a transform that it was not traced under, so each call must ask."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def occur_in(graph: Graph) -> bool:
    return any(module_of(node) in _MODULES or node.target is torch._C._enter_dual_level for node in graph.nodes)
