"""A run of supported operations as one autograd function."""

import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

import fastbp as fb
from fastbp.engine import parts_for
from fastbp.model import Model, walk
from fastbp.runtime.program import Program, Stopped, Workspace, this_thread
from fastbp.torch import plans
from fastbp.torch.nodes import example
from fastbp.torch.operations import FIRST
from fastbp.torch.partition import Run, assemble


class _Compiled(NamedTuple):
    program: Program
    moves_input: bool
    output_shape: tuple[int, ...]
    kept: list[int]  # the tensors that backward reads


def _empty(shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    """With `channels_last`, axis 1 varies fastest in memory."""
    if channels_last:
        return torch.empty_permuted(shape, (0, *range(2, len(shape)), 1), dtype=dtype, device="cpu")
    return torch.empty(shape, dtype=dtype, device="cpu")


def _compact(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """A tensor whose memory is as `_empty` would lay it out."""
    if not tensor.data_ptr():  # autograd's zeros may have no memory
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return (tensor.movedim(1, -1) if channels_last else tensor).contiguous()


class Kernel:
    """A run, callable on its input and its parameters, which stay PyTorch's.

    It keeps nothing of a call, for a graph may be called many times before one backward, even for different modules.
    """

    def __init__(self, run: Run) -> None:
        self.parameters: dict[str, Node] = {}
        self._model = Model(assemble(run.units, self.parameters, borrow=True), run.input_shape, run.dtype)
        x, y, layers = example(run.units[0].source), example(run.units[-1].node), walk(self._model.nodes)
        self._forms = [(tuple(map(int, t.shape)), t.dtype) for t in map(example, self.parameters.values())]
        self._sample, self._output_sample, self._dtype = tuple(x.shape[1:]), tuple(y.shape[1:]), x.dtype
        self._takes_images = run.input_channels == FIRST and x.ndim > 2
        # The output gets the strides that PyTorch would have given it, which later views rely on.
        gives_images = run.output_channels == FIRST and y.ndim > 2
        self._moves_output, self._is_output_last = (gives_images and y.is_contiguous() == it for it in (True, False))
        kinds = {type(node.layer) for node in layers}
        self._is_random, self._always_trains = fb.Dropout in kinds, bool(kinds & {fb.Dropout, fb.BatchNorm})
        self._compiled, self._idle = lru_cache(8)(self._compile), list[Workspace]()

    def _compile(self, shape: torch.Size, moves_input: bool, wanted: tuple[bool, ...], threads: int) -> _Compiled:
        if shape[1:] != self._sample:
            raise ValueError(f"expected samples of shape {self._sample}, got {tuple(shape[1:])}")
        parts, training = parts_for(self._model.work(shape[0]), threads), self._always_trains or bool(wanted)
        form = plans.Form(shape[0], parts, moves_input, self._moves_output, training, wanted)
        plan = plans.trace(self._model, list(self.parameters), form)
        used = plan.pointers_used("backward") if wanted else set()
        kept = [index for index, name in enumerate(["x", *self.parameters]) if name in used]
        return _Compiled(Program(plan), moves_input, (shape[0], *self._output_sample), kept)

    def forward(self, x: torch.Tensor, parameters: Sequence[torch.Tensor], context: Any = None) -> torch.Tensor:
        """Leaves what `backward` needs in autograd's context, if there is one."""
        if (forms := [(tensor.shape, tensor.dtype) for tensor in parameters]) != self._forms or x.dtype != self._dtype:
            raise ValueError(f"expected {self._dtype} and parameters of {self._forms}, got {x.dtype} and {forms}")
        moves_input, wanted = self._takes_images and x.is_contiguous(), context.needs_input_grad[1:] if context else ()
        program, _, shape, kept = compiled = self._compiled(x.shape, moves_input, wanted, fb.get_num_threads())
        tensors = [_compact(x, self._takes_images and not moves_input), *map(torch.Tensor.contiguous, parameters)]
        y, state = _empty(shape, self._dtype, self._is_output_last), self._is_random and _random_state()
        inputs = [y.data_ptr(), state.data_ptr() if self._is_random else 0, *map(torch.Tensor.data_ptr, tensors)]
        inputs += [0] * len(tensors)
        workspace = this_thread.workspace
        if context:
            workspace, tape = self._lend(program.workspace_size)
            context.kernel, context.compiled = self, compiled
            context.save_for_backward(tape, *[tensors[index] for index in kept])
        try:
            if program.plan.keeps_weights:
                program.launch(workspace, inputs, "weights")
            program.launch(workspace, inputs)
        except Stopped as stop:
            raise FloatingPointError(str(stop)) from None
        return y

    def _lend(self, size: int) -> tuple[Workspace, torch.Tensor]:
        """A workspace, and its memory as a tensor. It is used again once autograd has dropped that."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace()
        workspace.reserve(size)
        memory = workspace.memory[:size]
        weakref.finalize(memory, self._idle.append, workspace)
        return workspace, torch.from_numpy(memory)

    def backward(self, context: Any, delta: torch.Tensor) -> list[torch.Tensor | None]:
        """The gradients of the input and the parameters. As in PyTorch, the caller sees any NaN for itself."""
        (program, moves_input, _, kept), wanted = context.compiled, context.needs_input_grad
        tape, *saved = map(torch.Tensor.contiguous, context.saved_tensors)
        if tape.dtype != torch.uint8 or any(tensor.dtype != self._dtype for tensor in saved):
            raise RuntimeError("fastbp's backend cannot work with hooks that change the type of saved tensors")
        delta, is_last = _compact(delta, self._is_output_last), self._takes_images and not moves_input
        gradients = [_empty((len(delta), *self._sample), self._dtype, is_last) if wanted[1] else None]
        for (shape, dtype), is_wanted in zip(self._forms, wanted[2:], strict=True):
            gradients.append(_empty(shape, dtype, False) if is_wanted else None)
        pointers = [0] * len(gradients)
        for index, tensor in zip(kept, saved, strict=True):
            pointers[index] = tensor.data_ptr()
        pointers += [0 if gradient is None else gradient.data_ptr() for gradient in gradients]
        program.launch(Workspace(tape.numpy()), [delta.data_ptr(), 0, *pointers], "backward")
        return gradients

    def run(self, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *parameters)):
            return _Function.apply(self, x, *parameters)
        return self.forward(x, parameters)


def _random_state() -> torch.Tensor:
    return torch.randint(2**62, (2,), device="cpu")


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernel: Kernel, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        return kernel.forward(x, parameters, context)

    @staticmethod
    def backward(context: Any, delta: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():  # or a gradient penalty would silently do nothing
            raise RuntimeError("fastbp's backend has no second derivatives: use eager mode for create_graph=True")
        return None, *context.kernel.backward(context, delta)
