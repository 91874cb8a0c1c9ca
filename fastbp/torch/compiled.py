"""The `torch.compile` backend. It replaces each run of supported operations in a graph with one call."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from fastbp.support.checks import precision_name
from fastbp.torch import transforms
from fastbp.torch.kernel import Kernel
from fastbp.torch.partition import Partition


def backend(
    module: GraphModule, example_inputs: Any, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fastbp")` calls for each graph.

    Its one option is "precision". The others, and `mode`, tune other backends, and mean nothing here.
    """
    precision = precision_name((options or {}).get("precision", "full"))
    eager = GraphModule(module, copy.deepcopy(module.graph)).forward
    _fuse_runs(module.graph, precision)
    module.recompile()
    fused = module.forward
    return lambda *inputs: eager(*inputs) if transforms.are_active() else fused(*inputs)


def _fuse_runs(graph: Graph, precision: str) -> None:
    runs = Partition(graph).runs
    kernels = [Kernel(run, precision) for run in runs]
    for run, kernel in reversed(list(zip(runs, kernels, strict=True))):  # a run's source is replaced after it
        last = run.units[-1].node
        with graph.inserting_after(last):
            arguments = run.units[0].source, *kernel.parameters.values()
            last.replace_all_uses_with(graph.call_function(_as_function(kernel), arguments))
        for node in reversed(run.nodes):
            graph.erase_node(node)


def _as_function(kernel: Kernel) -> Callable[..., torch.Tensor]:
    def run_on_fastbp(*tensors: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
            return kernel.apply(*tensors)
        return kernel.forward(None, *tensors)

    return run_on_fastbp
