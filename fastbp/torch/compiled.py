"""The `torch.compile` backend. Each run of supported operations becomes one autograd function on a network."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

import fastbp as fb
from fastbp.model import walk
from fastbp.torch.operations import FIRST, example
from fastbp.torch.partition import Partition, Run, assemble
from fastbp.torch.tensors import as_tensor, channels_last, read_parameter, to_parameter


def blank_network(run: Run, layers: Sequence[Any]) -> fb.Network:
    x = example(run.units[0].source)
    shape = (*x.shape[2:], x.shape[1]) if run.input_channels == FIRST else tuple(x.shape[1:])
    return fb.Network.blank(layers, shape, np.float32 if x.dtype == torch.float32 else np.float64)


class Kernel:
    """A run, callable on its input and its parameters.

    The parameters stay PyTorch's, and are copied in at each call. Every forward pass that awaits its backward has a
    network to itself, for a graph may be called many times, even for different modules.
    """

    def __init__(self, run: Run) -> None:
        self.tensors: dict[str, Node] = {}
        first = blank_network(run, assemble(run.units, self.tensors))
        self._settings, self._idle = (first.layers, first.input_shape, first.dtype), [first]
        self._awaiting: dict[int, fb.Network] = {}
        self._tickets, self._lock = itertools.count(), threading.Lock()
        self.input_channels, self.output_channels = run.input_channels, run.output_channels
        self._is_contiguous = example(run.units[-1].node).is_contiguous()
        nodes = list(walk(first.engine.model.nodes))
        self._is_random = any(isinstance(node.layer, fb.Dropout) for node in nodes)
        training = [node.name for node in nodes if type(node.layer) is fb.BatchNorm]
        self._updated = {f"{name}.running_{kind}" for name in training for kind in ("mean", "var")}
        learning = {name.rpartition(".")[0] for name, node in self.tensors.items() if example(node).requires_grad}
        self._frozen = frozenset(node.name for node in nodes) - learning - set(training)

    def _borrow(self, parameters: Sequence[torch.Tensor]) -> fb.Network:
        with self._lock:
            net = self._idle.pop() if self._idle else fb.Network.blank(*self._settings)
        model, net.engine.revision = net.engine.model, net.engine.revision + 1
        net.engine.tape_handover.owner = net.engine.gradient_handover.owner = None  # the ticket does their job
        if model.frozen != self._frozen:
            model.set_frozen(self._frozen)
        for name, tensor in zip(self.tensors, parameters, strict=True):
            read_parameter(tensor, model.slots[name].view(model.values))
        if self._is_random:
            model.random_state[:] = int(torch.randint(2**62, ())), 0
        return net

    def _result(self, y: np.ndarray) -> torch.Tensor:
        """With the strides that PyTorch would have given, which later views rely on."""
        output = as_tensor(y, self.output_channels)
        return output.contiguous() if self._is_contiguous else output

    def forward(self, x: torch.Tensor, parameters: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The output, and a ticket for `backward`. The network is free again once the ticket is dropped."""
        net, ticket = self._borrow(parameters), np.array([next(self._tickets)])
        self._awaiting[number := int(ticket[0])] = net
        weakref.finalize(ticket, lambda: self._idle.append(self._awaiting.pop(number)))
        output, model = self._result(net.forward(channels_last(x, self.input_channels))), net.engine.model
        for name, tensor in zip(self.tensors, parameters, strict=True):
            if name in self._updated:
                tensor.detach().numpy()[...] = model.slots[name].view(model.values)
        return output, torch.from_numpy(ticket)

    def backward(self, ticket: torch.Tensor, delta: torch.Tensor, wanted: Sequence[bool]) -> list[torch.Tensor | None]:
        if (net := self._awaiting.get(int(ticket))) is None:
            raise RuntimeError("fastbp's backend cannot work with hooks that copy or offload saved tensors")
        model, dx = net.engine.model, None
        with contextlib.suppress(FloatingPointError):  # as in PyTorch, the caller sees such gradients for itself
            dx = net.backward(channels_last(delta, self.output_channels), wanted[0])
        if wanted[0] and dx is None:
            dx = np.full((len(delta), *net.input_shape), np.nan, net.dtype)
        names = zip(self.tensors, wanted[1:], strict=True)
        gradients = [
            to_parameter(model.slots[name].view(model.gradients)) if needed else None for name, needed in names
        ]
        return [None if dx is None else as_tensor(dx, self.input_channels), *gradients]

    def run(self, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *parameters)):
            return _Function.apply(self, x, *parameters)
        if self._updated or self._is_random:
            return self.forward(x, parameters)[0]
        net = self._borrow(parameters)
        output = self._result(net.predict(channels_last(x, self.input_channels)))
        self._idle.append(net)
        return output


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        output, ticket = kernel.forward(x, parameters)
        context.kernel = kernel
        context.save_for_backward(ticket)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, delta: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *context.kernel.backward(*context.saved_tensors, delta, context.needs_input_grad[1:])


def backend(module: GraphModule, example_inputs: Any) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fastbp")` calls for each graph."""
    graph, runs = module.graph, Partition(module.graph).runs
    kernels = [Kernel(run) for run in runs]
    for run, kernel in reversed(list(zip(runs, kernels, strict=True))):  # a run's source is replaced after it
        last = run.units[-1].node
        with graph.inserting_after(last):
            last.replace_all_uses_with(
                graph.call_function(_as_function(kernel), (run.units[0].source, *kernel.tensors.values()))
            )
        for node in reversed(run.nodes):
            graph.erase_node(node)
    module.recompile()
    return module.forward


def _as_function(kernel: Kernel) -> Callable[..., torch.Tensor]:
    def run_on_fastbp(*tensors: torch.Tensor) -> torch.Tensor:
        return kernel.run(*tensors)

    return run_on_fastbp
