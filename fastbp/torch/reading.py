"""Reads PyTorch's operators into fastbp's graph as they are called.

PyTorch functionalises them first, so a reader meets no write in place, and only the ATen operators that all of
PyTorch's many spellings come down to.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastbp.graph.symbolic import Symbolic
from fastbp.graph.values import Kind
from fastbp.layers.base import Layer
from fastbp.torch.held import Held, Unsupported, require
from fastbp.torch.rules import RULES, draws
from fastbp.torch.rules.table import READER, Weights

KINDS = {torch.bool: Kind.MASK, torch.int64: Kind.INDEX}
NO_RULE = "fastbp has no such operation"


def name_of_operator(operator: Any) -> str:
    return operator.overloadpacket.__name__


def _as_instance_norm(
    input: torch.Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """PyTorch's own takes the batch for more channels."""
    require(running_mean is None and running_var is None, "it keeps running statistics")
    require(input.shape[2:].numel() > 1, "it has one position")
    return torch.group_norm(input.contiguous(), input.shape[1], weight, bias, eps)


RESPELLED = {
    torch.nn.functional.instance_norm: _as_instance_norm,
    torch.Tensor.data.__get__: torch.Tensor.detach,  # which functionalisation would take for the tensor itself
}


class _Respelling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return RESPELLED.get(function, function)(*args, **kwargs or {})


class Reader(TorchDispatchMode):
    """`batch` is the number of samples. With `keeps_layers`, the graph is to become a network of the same layers."""

    keeps_layers = False

    def __init__(self, batch: int) -> None:
        super().__init__()
        self.batch = batch
        self.masks: list[draws.Mask] = []  # in the order of their draws
        self.result: Any = None  # PyTorch's, of the operator that is being read
        self.arguments: Sequence[Any] = ()
        self._known: dict[int, tuple[torch.Tensor, Any]] = {}  # by ids, which must not be used again

    @contextmanager
    def reading(self) -> Iterator[None]:
        token = READER.set(self)
        torch._enable_functionalization(reapply_views=True)
        try:
            with self, _Respelling(), torch.no_grad():
                yield
        finally:
            torch._disable_functionalization()
            READER.reset(token)

    def bind(self, tensor: torch.Tensor, held: Any) -> None:
        self._known[id(tensor)] = tensor, held

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._known

    def held(self, tensor: torch.Tensor) -> Any:
        require(self.knows(tensor), "it makes a tensor from data")
        _, held = self._known[id(tensor)]
        require(held is not None, "it needs positions or statistics that fastbp does not keep")
        return held

    def final(self, functional: torch.Tensor) -> Held:
        """What a tensor holds after all writes to it and its views."""
        torch._sync(functional)
        held = self.held(torch._from_functional_tensor(functional))
        require(isinstance(held, Held), draws.ONLY_AS_MASK)
        return held

    def apply(self, layer: Layer, x: Symbolic, weights: Weights) -> Symbolic:
        raise NotImplementedError

    def will_write(self, *statistics: torch.Tensor) -> None:
        """Batch norm writes its running statistics, though its schema does not say so."""

    def check(self, tensor: torch.Tensor) -> None:
        """Raises Unsupported unless fastbp could hold it."""
        require(tensor.is_cpu and tensor.layout == torch.strided, "it is not on plain, dense CPU tensors")
        require(tensor.numel(), "a tensor is empty")

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = self.execute(operator, args, kwargs or {})
        if operator is not torch.ops.prim.device.default:
            self.read(operator, args, kwargs or {}, result)
        return result

    def execute(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return operator(*args, **kwargs)

    def read(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        name = name_of_operator(operator)
        require(operator.namespace == "aten" and name in RULES, NO_RULE)
        if name == "squeeze" and self.knows(args[0]) and self._known[id(args[0])][1] is None:
            return self.bind(result, None)  # the positions that a pool over signals gives
        self.result, self.arguments = result, args
        args, kwargs = tree_map_only(torch.Tensor, self.held, (args, kwargs))
        rule: Callable[..., Any] = RULES[name]
        if any(isinstance(each, draws.Draw) for each in tree_leaves((args, kwargs))):
            rule = draws.rule_for(name)
        try:
            made = tree_leaves(rule(*args, **kwargs))
        except (TypeError, ValueError) as error:
            raise Unsupported(f"of its arguments: {error}") from None
        for number, tensor in enumerate(tree_leaves(result)):
            held = made[number] if number < len(made) else None
            if isinstance(held, Held) and name != "empty":  # batch norm makes one that it never uses
                self.check(tensor)
                self._check_kind(name, tensor, held)
            self.bind(tensor, held)

    def _check_kind(self, name: str, tensor: torch.Tensor, held: Held) -> None:
        require(held.shape == tensor.shape, "it broadcasts")
        is_count = name == "sum" and (self.arguments[0].dtype, tensor.dtype) == (torch.bool, torch.int64)
        is_ids = self.keeps_layers and tensor.dtype == torch.int64 and name in ("view", "select", "slice", "unbind")
        fits = held.tensor.value.kind is KINDS.get(tensor.dtype, Kind.REAL)
        is_known_type = tensor.dtype in KINDS or tensor.is_floating_point()
        require(is_count or is_ids or (fits and is_known_type), "it computes with whole numbers")
