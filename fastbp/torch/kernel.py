"""A run of supported operations as one autograd function.

A graph may hold many small runs, each in place of a single operation of PyTorch's, so a call does as little as it can.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import torch
from torch.fx import Node

from fastbp.model import Model
from fastbp.runtime.program import Program
from fastbp.runtime.segment import Stopped
from fastbp.runtime.threads import get_num_threads
from fastbp.runtime.workspace import this_thread
from fastbp.torch import plans
from fastbp.torch.memory import Blank, Tapes, allocate
from fastbp.torch.nodes import example
from fastbp.torch.operations import FIRST
from fastbp.torch.partition import Run, assemble

_contiguous, _address = torch.Tensor.contiguous, torch.Tensor.data_ptr


class _Passes:
    """Forward and backward for one form of call. `tensors` describes x and the parameters, by their names."""

    def __init__(self, program: Program, tensors: dict[str, Blank], output: Blank, wanted: Sequence[str]) -> None:
        plan, names = program.plan, list(tensors)
        self.workspace_size, self.output = program.workspace_size, output
        self.is_random, self.sizes = "random state" in plan.inputs, [blank.nbytes for blank in tensors.values()]
        sections = [section for section in plan.sections if section != "backward"]
        self.forward = [program.caller(["y", *names, "random state"], section) for section in sections]
        if wanted:
            used = plan.pointers_used("backward")
            self.kept = [name in used for name in names]
            self.kept_sizes = [self.workspace_size, *compress(self.sizes, self.kept), output.nbytes]
            self.gradients = [blank if name in wanted else None for name, blank in tensors.items()]
            pointers = *compress(names, self.kept), "∂y", *(f"∂{name}" for name in names)
            self.backward = program.caller(pointers, "backward")


def _expect_sizes(tensors: Sequence[torch.Tensor], sizes: list[int]) -> None:
    if (actual := [tensor.nbytes for tensor in tensors]) != sizes:
        raise ValueError(f"fastbp's backend expected tensors of {sizes} bytes, got {actual}")


class Kernel:
    """`apply(x, *parameters)` computes a run. The parameters stay PyTorch's.

    It keeps nothing of a call, for a graph may be called many times before one backward, even for different modules.
    """

    def __init__(self, run: Run) -> None:
        self.parameters: dict[str, Node] = {}
        self._run, self._layers = run, assemble(run.units, self.parameters, borrow=True)
        x, y = example(run.units[0].source), example(run.units[-1].node)
        self._dtype, self._is_y_last = x.dtype, not y.is_contiguous()
        self._takes_images, self._gives_images = run.input_channels == FIRST, run.output_channels == FIRST
        self._passes, self._tapes = lru_cache(64)(self._prepare), Tapes()
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        # `Function.apply` itself only adds Python for functorch, which cannot transform this function anyway.
        function: Any = super(torch.autograd.Function, type("Fastbp", (torch.autograd.Function,), methods))
        self.apply = function.apply if y.requires_grad else partial(self._forward, None)

    def _prepare(self, shape: torch.Size, is_x_last: bool, needs_gradient: tuple[bool, ...], _threads: int) -> _Passes:
        model = Model(self._layers, self._run.sample_shape(shape), self._run.dtype)
        tensors = {"x": Blank.of(shape, self._dtype, is_x_last)}
        for name, own in model.shapes(self.parameters).items():
            tensors[name] = Blank.of((own[-1], own[-2], *own[:-2]) if len(own) > 2 else own, self._dtype)
        wanted, (*positions, channels) = list(compress(tensors, needs_gradient)), model.output_shape
        moves = self._takes_images and not is_x_last, self._gives_images and not self._is_y_last
        sample = (channels, *positions) if self._gives_images else model.output_shape
        output = Blank.of((shape[0], *sample), self._dtype, self._is_y_last)
        return _Passes(Program(plans.trace(model, shape[0], *moves, wanted)), tensors, output, wanted)

    def _forward(self, context: Any, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        """Leaves what backward needs in autograd's context, if there is one."""
        is_x_last = self._takes_images and not x.is_contiguous()
        passes = self._passes(x.shape, is_x_last, context.needs_input_grad if context else (), get_num_threads())
        tensors = [*map(_contiguous, (x.movedim(1, -1) if is_x_last else x, *parameters))]
        _expect_sizes(tensors, passes.sizes)
        if context:
            context.passes, tape = passes, self._tapes.take(passes.workspace_size)
            context.save_for_backward(tape, *compress(tensors, passes.kept))
        workspace = tape.data_ptr() if context else this_thread.workspace.reserve(passes.workspace_size)
        y, random_state = allocate(*passes.output), torch.randint(2**62, (2,), device="cpu") if passes.is_random else x
        try:
            for section in passes.forward:
                section(workspace, *map(_address, (y, *tensors, random_state)))
        except Stopped as stop:
            raise FloatingPointError(str(stop)) from None
        return y

    def _backward(self, context: Any, delta: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """The gradients of the input and the parameters. As in PyTorch, the caller sees any NaN for itself."""
        if torch.is_grad_enabled():  # or a gradient penalty would silently do nothing
            raise RuntimeError("fastbp's backend has no second derivatives: use eager mode for create_graph=True")
        if not delta.data_ptr():  # autograd's zeros may have no memory
            delta = torch.zeros_like(delta)
        passes = context.passes
        tensors = [*map(_contiguous, (*context.saved_tensors, delta.movedim(1, -1) if self._is_y_last else delta))]
        _expect_sizes(tensors, passes.kept_sizes)
        gradients = [blank and allocate(*blank) for blank in passes.gradients]
        passes.backward(*map(_address, tensors), *[0 if tensor is None else tensor.data_ptr() for tensor in gradients])
        return tuple(gradients)
