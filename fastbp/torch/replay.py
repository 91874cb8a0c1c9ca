"""Backward in PyTorch, for what fastbp's own cannot give: second derivatives, tangents and batches of gradients.

The run's calls are made again in eager mode, with the dropout masks that fastbp drew.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastbp.graph.ops.elementwise import Broadcast
from fastbp.graph.ops.randomness import Drop, DropTogether
from fastbp.graph.symbolic import Builder, emit
from fastbp.graph.values import Graph
from fastbp.runtime.workspace import Workspace
from fastbp.torch import plans
from fastbp.torch.held import Held
from fastbp.torch.passes import Gradients, Passes

_VMAP_KEYS = [torch._C._dispatch_key_parse(name) for name in ("VmapMode", "FuncTorchVmapMode")]


def _in_pytorchs_order(numbers: torch.Tensor, like: Held) -> torch.Tensor:
    spread = numbers.reshape(-1, *(like.sizes[dim] for dim in like.order))
    axes = [1 + like.order.index(dim) for dim in range(like.ndim)]
    axes.insert(like.batch_dim or 0, 0)
    shape = [size if dim == like.batch_dim else like.sizes[dim] for dim, size in enumerate(like.shape)]
    return spread.permute(axes).reshape(shape)


def _masks(passes: Passes, random_state: torch.Tensor) -> Iterator[torch.Tensor | None]:
    """The graph's random ops, on ones, in the order in which PyTorch would draw."""
    reading = passes.reading
    with Builder() as builder:
        draws = [node for node in reading.graph.nodes if isinstance(node.op, Drop | DropTogether)]
        masks = {y: emit(op, emit(Broadcast(x.shape, True), 1)).value for op, (x,), (y,), _ in draws}
    program = plans.program(plans.Task.of(Graph([], {}, builder.nodes, [*masks.values()]), []), passes.settings)
    dtype, state = getattr(torch, reading.dtype.name), random_state.clone()
    tensors = {y: torch.empty(reading.batch, *y.shape, dtype=dtype, device="cpu") for y in masks}
    pointers = {f"y {number}": tensor.data_ptr() for number, tensor in enumerate(tensors.values())}
    program.run(Workspace(), reading.batch, {"random state": state.data_ptr(), **pointers})
    for mask in reading.masks:
        if held := mask.dropped:
            yield _in_pytorchs_order(tensors[held.tensor.value], held)[*map(slice, mask.shape)] != 0
        else:
            yield None


class _SameMasks(TorchDispatchMode):
    def __init__(self, masks: Sequence[torch.Tensor | None]) -> None:
        super().__init__()
        self._masks = iter(masks)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if operator.overloadpacket not in (torch.ops.aten.bernoulli_, torch.ops.aten.bernoulli):
            return operator(*args, **kwargs or {})
        target = args[0] if operator._schema.is_mutable else torch.empty_like(args[0])
        return target.zero_() if (mask := next(self._masks)) is None else target.copy_(mask)


def gradients(
    eager: Callable[..., Any], passes: Passes, arguments: Sequence[Any], random_state: Any, deltas: Sequence[Any]
) -> Gradients:
    """`arguments` start with the run's tensors."""
    keys = torch._C.DispatchKeySet(_VMAP_KEYS[0]).add(_VMAP_KEYS[1])  # which refuse random operators
    with torch.enable_grad(), torch._C._ExcludeDispatchKeyGuard(keys):
        own = list(arguments)
        for number in passes.reading.written:
            own[number] = own[number].clone()
        for number in passes.wanted:  # one input may come from another, and that path is not ours
            own[number] = own[number].view_as(own[number])
        with _SameMasks([*_masks(passes, random_state)] if passes.reading.masks else []):
            outputs = eager(*own)
    seeds = [number for number in passes.seeds if deltas[number] is not None]
    found = torch.autograd.grad(
        [outputs[number] for number in seeds],
        [own[number] for number in passes.wanted],
        [deltas[number] for number in seeds],
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    by_number = dict(zip(passes.wanted, found, strict=True))
    return [by_number.get(number) for number in range(len(passes.reading.inputs))]
