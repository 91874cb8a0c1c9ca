"""The `torch.compile` backend. It replaces each run of supported operations in a graph with one call."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from fastbp.support.checks import precision_name
from fastbp.torch.kernel import Kernel
from fastbp.torch.partition import Partition
from fastbp.torch.runs import Run, same_tensor


def backend(
    module: GraphModule, example_inputs: Any, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fastbp")` calls for each graph.

    Its one option is "precision". The others, and `mode`, tune other backends, and mean nothing here.
    """
    precision = precision_name(options["precision"]) if options and "precision" in options else None
    module.graph = _with_runs(module.graph, Partition(module.graph).runs, precision)
    return module.forward


def _with_runs(old: Graph, runs: Sequence[Run], precision: str | None) -> Graph:
    graph = Graph()
    copies: dict[Node, Node] = {}
    run_of = {node: run for run in runs for node in run.nodes}
    for node in old.nodes:
        if (run := run_of.get(node)) is None:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif node is run.nodes[-1]:
            results = graph.call_function(_as_function(run, precision), tuple(copies[each] for each in run.inputs))
            for number, output in enumerate(run.outputs):
                is_alone = len(run.outputs) == 1
                copies[output] = results if is_alone else graph.call_function(operator.getitem, (results, number))
            for view in run.views:
                original = same_tensor(view)
                copies[view] = copies[original] if original else graph.node_copy(view, copies.__getitem__)
    return graph


def _as_function(run: Run, precision: str | None) -> Callable[..., Any]:
    kernel, results = Kernel(run, precision), 0 if len(run.outputs) == 1 else slice(None)

    def run_on_fastbp(*arguments: Any) -> Any:
        return kernel(*arguments)[results]

    return run_on_fastbp
