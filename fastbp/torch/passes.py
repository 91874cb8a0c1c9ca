"""Forward and backward of a run, for one form of call: its sizes, strides, numbers and threads."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fastbp.graph.gradients import origins
from fastbp.graph.values import Kind
from fastbp.model.cost import cost_of
from fastbp.runtime.program import Program
from fastbp.runtime.workspace import this_thread
from fastbp.torch import plans
from fastbp.torch.drafts import Reading
from fastbp.torch.memory import POOLED_BYTES, Blank, Pool, allocate

type Gradients = list[torch.Tensor | None]
_address = torch.Tensor.data_ptr


def _names(word: str, numbers: Any) -> list[str]:
    return [f"{word} {number}" for number in numbers]


class Passes:
    """`wanted` are the inputs whose gradients backward gives, and `seeds` the outputs that have any."""

    def __init__(
        self,
        reading: Reading,
        blanks: Sequence[Blank],
        needs_gradient: Sequence[bool],
        precision: str,
        threads: int,
        plan: Callable[..., Program],
    ) -> None:
        self.reading = reading
        graph, batch = reading.graph, reading.batch
        self.settings = plans.Settings(cost_of(graph).sizing(batch, threads), reading.dtype, precision)
        learned = {value: number for number, value in enumerate(reading.values) if needs_gradient[number]}
        # For each output, the inputs that its gradient reaches.
        self.reach = [{learned[x] for x in origins(graph.nodes, y) if x in learned} for y in graph.outputs if learned]
        self.wanted = tuple(sorted(set().union(*self.reach)))
        self.seeds = tuple(n for n, y in enumerate(graph.outputs) if learned and self.reach[n] and y.kind is Kind.REAL)
        program = plan(plans.Task.of(graph, reading.values), self.settings, self.wanted, self.seeds)
        self.workspace_size = program.workspace_size
        self.is_random = "random state" in plans.pointers_used(program, "main")
        self.copied = [number for number, blank in enumerate(blanks) if blank != reading.inputs[number]]
        self._rounds = reading.outputs != reading.eager_outputs
        inputs, outputs = _names("x", range(len(blanks))), _names("y", range(len(graph.outputs)))
        self._forward = program.caller(["random state", *inputs, *outputs])
        if self.wanted:
            used = plans.pointers_used(program, "backward")
            self.kept = [number for number, name in enumerate(inputs) if name in used]
            weights = [(number, x) for number, x in enumerate(reading.values) if not x.is_batch]
            self._pooled = {number for number, x in weights if x.size * reading.dtype.itemsize >= POOLED_BYTES}
            pointers = *_names("x", self.kept), *_names("∂y", self.seeds), *_names("∂x", self.wanted)
            self._backward = program.caller(pointers, "backward")

    def forward(self, tensors: Sequence[torch.Tensor], tape: Any, random_state: Any) -> list[torch.Tensor]:
        """Without a `tape`, nothing is left for backward."""
        reading = self.reading
        if self.copied:
            tensors = list(tensors)
            for number in self.copied:
                tensors[number] = reading.inputs[number].holding(tensors[number])
        workspace = this_thread.workspace.reserve(self.workspace_size) if tape is None else _address(tape)
        outputs = [allocate(*blank) for blank in reading.outputs]
        random = 0 if random_state is None else _address(random_state)
        self._forward(workspace, reading.batch, random, *map(_address, tensors), *map(_address, outputs))
        return [*map(Blank.holding, reading.eager_outputs, outputs, strict=True)] if self._rounds else outputs

    def backward(
        self, tape: torch.Tensor, kept: Sequence[torch.Tensor], deltas: Sequence[Any], pools: Mapping[int, Pool]
    ) -> Gradients:
        """A missing δ counts as zeros."""
        reading = self.reading
        if tape.nbytes != self.workspace_size or not tape.is_contiguous():
            raise ValueError(f"fastbp's backend expected tensors of {self.workspace_size} bytes, got {tape.nbytes}")
        sources = [reading.inputs[number].holding(x) for number, x in zip(self.kept, kept, strict=True)]
        for number in self.seeds:
            blank, delta = reading.outputs[number], deltas[number]
            sources.append(allocate(*blank).zero_() if delta is None else blank.holding(delta))
        gradients: Gradients = [None] * len(reading.inputs)
        for number in self.wanted:
            new = pools[number].allocate if number in self._pooled else allocate
            sources.append(gradient := new(*reading.inputs[number]))
            gradients[number] = gradient
        self._backward(_address(tape), reading.batch, *map(_address, sources))
        return gradients
