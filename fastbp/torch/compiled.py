"""The `torch.compile` backend. Each run of supported operations becomes one autograd function on a network."""

import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

import fastbp as fb
from fastbp.model import walk
from fastbp.torch.linear import BorrowingDense
from fastbp.torch.nodes import example
from fastbp.torch.operations import FIRST
from fastbp.torch.partition import Partition, Run, assemble
from fastbp.torch.tensors import as_tensor, channels_last, read_parameter, to_parameter


def blank_network(run: Run, layers: Sequence[Any]) -> fb.Network:
    x = example(run.units[0].source)
    shape = (*x.shape[2:], x.shape[1]) if run.input_channels == FIRST else tuple(x.shape[1:])
    return fb.Network.blank(layers, shape, np.float32 if x.dtype == torch.float32 else np.float64)


class _Runner:
    """A network that mirrors a run's parameters, for one forward pass and its backward at a time."""

    def __init__(self, net: fb.Network, names: Iterable[str], frozen: frozenset[str]) -> None:
        model = net.engine.model
        model.set_frozen(frozen)
        borrowed = {node.layer.key for node in walk(model.nodes) if isinstance(node.layer, BorrowingDense)}
        self.net, self._names = net, list(names)
        self._values = [None if name in borrowed else model.slots[name].view(model.values) for name in names]
        self._gradients = {name: model.slots[name].view(model.gradients) for name in model.trainable}
        self._borrowed = [name for name in names if name in borrowed]

    def read(self, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies the parameters in. Returns those that it only points to."""
        engine, weights = self.net.engine, []
        engine.revision += 1
        engine.tape_handover.owner = engine.gradient_handover.owner = None  # the kernel's tickets do their job
        for name, tensor, values in zip(self._names, parameters, self._values, strict=True):
            if values is not None:
                read_parameter(tensor, values)
                continue
            weights.append(tensor.contiguous())
            engine.borrowed[name] = weights[-1].data_ptr()
        return weights

    def write(self, parameters: Sequence[torch.Tensor], names: Container[str]) -> None:
        for name, tensor, values in zip(self._names, parameters, self._values, strict=True):
            if name in names:
                tensor.detach().numpy()[...] = values

    def backward(
        self, delta: np.ndarray, weights: Sequence[torch.Tensor], wanted: Sequence[bool]
    ) -> tuple[np.ndarray | None, list[torch.Tensor | None]]:
        """The gradients of the input and the parameters. As in PyTorch, the caller sees any NaN for itself."""
        net, own, dx = self.net, {}, None
        for name, weight in zip(self._borrowed, weights, strict=True):
            net.engine.borrowed[name] = weight.data_ptr()
            if name in self._gradients:
                own[name] = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
                net.engine.borrowed[f"{name} gradient"] = own[name].data_ptr()
        try:
            dx = net.backward(delta, wanted[0])
        except FloatingPointError:
            dx = np.full((len(delta), *net.input_shape), np.nan, net.dtype) if wanted[0] else None
        gradients = [
            (own[name] if name in own else to_parameter(self._gradients[name])) if needed else None
            for name, needed in zip(self._names, wanted[1:], strict=True)
        ]
        return dx, gradients


class Kernel:
    """A run, callable on its input and its parameters, which stay PyTorch's.

    Every forward pass that awaits its backward has a runner to itself, for a graph may be called many times, even for
    different modules.
    """

    def __init__(self, run: Run) -> None:
        self.tensors: dict[str, Node] = {}
        first = blank_network(run, assemble(run.units, self.tensors, borrow=True))
        self._settings, nodes = (first.layers, first.input_shape, first.dtype), list(walk(first.engine.model.nodes))
        self._forms = [(tuple(map(int, t.shape)), t.dtype) for t in map(example, self.tensors.values())]
        self._input_channels, self._output_channels = run.input_channels, run.output_channels
        self._is_contiguous = example(run.units[-1].node).is_contiguous()
        self._is_random = any(isinstance(node.layer, fb.Dropout) for node in nodes)
        training = [node.name for node in nodes if type(node.layer) is fb.BatchNorm]
        self._updated = {f"{name}.running_{kind}" for name in training for kind in ("mean", "var")}
        learning = {name.rpartition(".")[0] for name, node in self.tensors.items() if example(node).requires_grad}
        self._frozen = frozenset(node.name for node in nodes) - learning - set(training)
        self._idle, self._awaiting = [_Runner(first, self.tensors, self._frozen)], dict[int, _Runner]()
        self._tickets = itertools.count()

    def _take_runner(self, parameters: Sequence[torch.Tensor]) -> _Runner:
        if (forms := [(tensor.shape, tensor.dtype) for tensor in parameters]) != self._forms:
            raise ValueError(f"expected parameters of {self._forms}, got {forms}")
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = _Runner(fb.Network.blank(*self._settings), self.tensors, self._frozen)
        if self._is_random:
            runner.net.engine.model.random_state[:] = int(torch.randint(2**62, ())), 0
        return runner

    def forward(self, x: torch.Tensor, parameters: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The output, then what `backward` needs: a ticket, and the borrowed weights.

        The runner is free again once the ticket is dropped.
        """
        runner, ticket = self._take_runner(parameters), np.array([number := next(self._tickets)])
        self._awaiting[number] = runner
        weakref.finalize(ticket, lambda: self._idle.append(self._awaiting.pop(number)))
        weights = runner.read(parameters)
        y = runner.net.forward(channels_last(x, self._input_channels))
        if self._updated:
            runner.write(parameters, self._updated)
        # It gets the strides that PyTorch would have given it, which later views rely on.
        return as_tensor(y, self._output_channels, self._is_contiguous), torch.from_numpy(ticket), *weights

    def backward(
        self, delta: torch.Tensor, wanted: Sequence[bool], ticket: torch.Tensor, *weights: torch.Tensor
    ) -> list[torch.Tensor | None]:
        if (runner := self._awaiting.get(int(ticket))) is None:
            raise RuntimeError("fastbp's backend cannot work with hooks that copy or offload saved tensors")
        weights = tuple(weight.contiguous() for weight in weights)
        dx, gradients = runner.backward(channels_last(delta, self._output_channels), weights, wanted)
        return [None if dx is None else as_tensor(dx, self._input_channels), *gradients]

    def run(self, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *parameters)):
            return _Function.apply(self, x, *parameters)
        # `predict` packs the weights for later calls, which only a convolution's many positions repay at once.
        if self._updated or self._is_random or x.ndim == 2:
            return self.forward(x, parameters)[0]
        runner = self._take_runner(parameters)
        _alive = runner.read(parameters)
        y = runner.net.predict(channels_last(x, self._input_channels))
        self._idle.append(runner)
        return as_tensor(y, self._output_channels, self._is_contiguous)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        output, *saved = kernel.forward(x, parameters)
        context.kernel = kernel
        context.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(context: Any, delta: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():  # or a gradient penalty would silently do nothing
            raise RuntimeError("fastbp's backend has no second derivatives: use eager mode for create_graph=True")
        return None, *context.kernel.backward(delta, context.needs_input_grad[1:], *context.saved_tensors)


def backend(module: GraphModule, example_inputs: Any) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fastbp")` calls for each graph."""
    graph, runs = module.graph, Partition(module.graph).runs
    kernels = [Kernel(run) for run in runs]
    for run, kernel in reversed(list(zip(runs, kernels, strict=True))):  # a run's source is replaced after it
        last = run.units[-1].node
        with graph.inserting_after(last):
            arguments = run.units[0].source, *kernel.tensors.values()
            last.replace_all_uses_with(graph.call_function(_as_function(kernel), arguments))
        for node in reversed(run.nodes):
            graph.erase_node(node)
    module.recompile()
    return module.forward


def _as_function(kernel: Kernel) -> Callable[..., torch.Tensor]:
    def run_on_fastbp(*tensors: torch.Tensor) -> torch.Tensor:
        return kernel.run(*tensors)

    return run_on_fastbp
