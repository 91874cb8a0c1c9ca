"""The `torch.compile` backend. It replaces each run of supported operations in a graph with one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from fastbp.torch.kernel import Kernel
from fastbp.torch.partition import Partition


def backend(module: GraphModule, example_inputs: Any) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fastbp")` calls for each graph."""
    graph, runs = module.graph, Partition(module.graph).runs
    kernels = [Kernel(run) for run in runs]
    for run, kernel in reversed(list(zip(runs, kernels, strict=True))):  # a run's source is replaced after it
        last = run.units[-1].node
        with graph.inserting_after(last):
            arguments = run.units[0].source, *kernel.parameters.values()
            last.replace_all_uses_with(graph.call_function(_as_function(kernel), arguments))
        for node in reversed(run.nodes):
            graph.erase_node(node)
    module.recompile()
    return module.forward


def _as_function(kernel: Kernel) -> Callable[..., torch.Tensor]:
    def run_on_fastbp(*tensors: torch.Tensor) -> torch.Tensor:
        return kernel.apply(*tensors)

    return run_on_fastbp
