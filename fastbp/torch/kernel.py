"""A run of supported operations as one autograd function.

A graph may hold many small runs, each in place of a single operation of PyTorch's, so a call does as little as it can.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.autograd import forward_ad
from torch.fx import Node

from fastbp.model.definition import Definition
from fastbp.model.model import Model
from fastbp.runtime.program import Program
from fastbp.runtime.segment import Stopped
from fastbp.runtime.threads import get_num_threads
from fastbp.runtime.workspace import this_thread
from fastbp.torch import plans
from fastbp.torch.batched import Gradients, backward_of_each, is_batched
from fastbp.torch.memory import Blank, Tapes, allocate, with_strides
from fastbp.torch.nodes import example
from fastbp.torch.operations import CHANNELS_FIRST
from fastbp.torch.partition import FusedRun, assemble

_contiguous, _address = torch.Tensor.contiguous, torch.Tensor.data_ptr


class _Passes:
    """Forward and backward for one form of call. `tensors` describes x and the parameters, by their names."""

    def __init__(self, program: Program, tensors: dict[str, Blank], output: Blank, wanted: Sequence[str]) -> None:
        names = list(tensors)
        self.workspace_size = program.workspace_size
        self.output = output
        self.batch = output.shape[0]
        self.is_random = "random state" in plans.pointers_used(program, "main")
        self.sizes = [blank.nbytes for blank in tensors.values()]
        sections = [section for section in program.sections if section != "backward"]
        self.forward = [program.caller(["y", *names, "random state"], section) for section in sections]
        if wanted:
            used = plans.pointers_used(program, "backward")
            self.kept = [name in used for name in names]
            self.kept_sizes = [self.workspace_size, *compress(self.sizes, self.kept), output.nbytes]
            self.gradients = [blank if name in wanted else None for name, blank in tensors.items()]
            pointers = *compress(names, self.kept), "∂y", *(f"∂{name}" for name in names)
            self.backward = program.caller(pointers, "backward")


def _expect_sizes(tensors: Sequence[torch.Tensor], sizes: list[int]) -> None:
    if (actual := [tensor.nbytes for tensor in tensors]) != sizes:
        raise ValueError(f"fastbp's backend expected tensors of {sizes} bytes, got {actual}")


def _is_permuted(tensor: torch.Tensor) -> bool:
    """Whether it fills its memory, but with its axes in another order."""
    return not tensor.is_contiguous() and is_non_overlapping_and_dense_or_false(tensor)


class Kernel:
    """`apply(x, *parameters)` computes a run under autograd. The parameters stay PyTorch's.

    It keeps nothing of a call, for a graph may be called many times before one backward, even for different modules.
    """

    def __init__(self, run: FusedRun, precision: str) -> None:
        self._precision = precision
        self.parameters: dict[str, Node] = {}
        self._run, self._layers = run, assemble(run.units, self.parameters)
        x, y = example(run.units[0].source), example(run.units[-1].node)
        self._dtype, self._is_y_last = x.dtype, not y.is_contiguous()
        self._takes_images, self._gives_images = (
            run.input_channels == CHANNELS_FIRST,
            run.output_channels == CHANNELS_FIRST,
        )
        self._passes = lru_cache(512)(self._prepare)
        self._model = lru_cache(16)(lambda shape: Model(Definition.chain(self._layers, shape)))
        self._program = lru_cache(64)(plans.program)
        self._tapes = Tapes()
        inputs = x, *map(example, self.parameters.values())
        self._permuted = [index for index, tensor in enumerate(inputs) if _is_permuted(tensor)]
        methods = {"forward": staticmethod(self.forward), "backward": staticmethod(self._backward)}
        # `Function.apply` itself only adds Python for functorch, which cannot transform this function anyway.
        function: Any = super(torch.autograd.Function, type("Fastbp", (torch.autograd.Function,), methods))
        self.apply = function.apply

    def _prepare(self, shape: torch.Size, is_x_last: bool, needs_gradient: tuple[bool, ...], _threads: int) -> _Passes:
        model = self._model(self._run.sample_shape(shape))
        tensors = {"x": Blank.of(shape, self._dtype, is_x_last)}
        for name in self.parameters:
            tensors[name] = Blank.of(plans.pytorchs_shape(model.weights[name].shape), self._dtype)
        wanted = tuple(compress(tensors, needs_gradient))
        *positions, channels = model.output_shapes[0]
        moves = self._takes_images and not is_x_last, self._gives_images and not self._is_y_last
        sample = (channels, *positions) if self._gives_images else model.output_shapes[0]
        output = Blank.of((shape[0], *sample), self._dtype, self._is_y_last)
        program = self._program(model, model.cost.sizing(shape[0]), self._run.dtype, *moves, wanted, self._precision)
        return _Passes(program, tensors, output, wanted)

    def forward(self, context: Any, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        """Leaves what backward needs in autograd's context, if there is one."""
        is_x_last = self._takes_images and not x.is_contiguous()
        passes = self._passes(x.shape, is_x_last, context.needs_input_grad if context else (), get_num_threads())
        tensors = [*map(_contiguous, (x.movedim(1, -1) if is_x_last else x, *parameters))]
        _expect_sizes(tensors, passes.sizes)
        if context:
            context.passes, tape = passes, self._tapes.take(passes.workspace_size)
            context.save_for_backward(tape, *compress(tensors, passes.kept))
            if self._permuted:
                context.strides = [tensor.stride() for tensor in (x, *parameters)]
        workspace = tape.data_ptr() if context else this_thread.workspace.reserve(passes.workspace_size)
        y, random_state = allocate(*passes.output), torch.randint(2**62, (2,), device="cpu") if passes.is_random else x
        try:
            for section in passes.forward:
                section(workspace, passes.batch, *map(_address, (y, *tensors, random_state)))
        except Stopped as stop:
            raise FloatingPointError(str(stop)) from None
        return y

    def _backward(self, context: Any, delta: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """The gradients of the input and the parameters. As in PyTorch, the caller sees any NaN for itself."""
        if torch.is_grad_enabled():  # or a gradient penalty would silently do nothing
            raise RuntimeError("fastbp's backend has no second derivatives: use eager mode for create_graph=True")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(delta).tangent is not None:
            raise RuntimeError("fastbp's backend has no second derivatives: use eager mode for a tangent in backward")
        if is_batched(delta):
            return tuple(backward_of_each(partial(self._gradients, context), delta, context.passes.gradients))
        gradients = self._gradients(context, delta)
        for index in self._permuted:  # fused optimizers take a gradient to lie in memory as its parameter does
            if (gradient := gradients[index]) is not None:
                gradients[index] = with_strides(gradient, context.strides[index])
        return tuple(gradients)

    def _gradients(self, context: Any, delta: torch.Tensor) -> Gradients:
        if not delta.data_ptr():  # autograd's zeros may have no memory
            delta = torch.zeros_like(delta)
        passes = context.passes
        tensors = [*map(_contiguous, (*context.saved_tensors, delta.movedim(1, -1) if self._is_y_last else delta))]
        _expect_sizes(tensors, passes.kept_sizes)
        gradients = [blank and allocate(*blank) for blank in passes.gradients]
        tape, *sources = map(_address, tensors)
        passes.backward(tape, passes.batch, *sources, *[0 if each is None else each.data_ptr() for each in gradients])
        return gradients
