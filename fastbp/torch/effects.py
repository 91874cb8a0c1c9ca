"""What the calls of a graph do to their arguments.

Names do not tell: `F.relu6(h, True)` overwrites h. So each call is rehearsed on tensors that hold no data, and the
schemas of the operators that it reaches say what they write.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from fastbp.torch.nodes import example, tensors_of


@dataclass
class Effects:
    """Examples of the tensors that one call changes."""

    written: list[torch.Tensor] = field(default_factory=list)
    reshaped: list[torch.Tensor] = field(default_factory=list)  # these get other sizes or strides


class _Observer(TorchDispatchMode):
    """Notes what operators do to the stand-ins that it has made."""

    def __init__(self) -> None:
        super().__init__()
        self.effects = Effects()
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def stand_in(self, value: Any) -> Any:
        """Something like an example value, with the sizes that the graph was traced for."""
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return value.node.hint
        if not isinstance(value, torch.Tensor):
            return value
        shape, strides = ([*map(self.stand_in, sizes)] for sizes in (value.shape, value.stride()))
        stand_in = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
        self._pairs.append((stand_in, value))
        return stand_in

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        parameters = operator._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | (kwargs or {})
        targets = tree_leaves([given.get(parameter.name) for parameter in parameters if parameter.is_write])
        for stand_in, original in self._pairs:
            if any(target is not None and torch._C._is_alias_of(target, stand_in) for target in targets):
                self.effects.written.append(original)
                if torch.Tag.inplace_view in operator.tags:
                    self.effects.reshaped.append(original)
        return operator(*args, **(kwargs or {}))


def _function(node: Node) -> Callable[..., Any]:
    if node.op == "call_method":
        return lambda owner, *args, **kwargs: getattr(owner, node.target)(*args, **kwargs)
    return node.target


def rehearse(node: Node) -> Effects:
    arguments = tensors_of(node)
    if not arguments:
        return Effects()
    observer = _Observer()
    try:
        with FakeTensorMode(), torch.no_grad():
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: tree_map(observer.stand_in, example(n)))
            with observer:
                _function(node)(*args, **kwargs)
    except Exception:  # it needs real data, or runs a graph of its own, so it may write anything
        observer.effects.written = arguments
    return observer.effects
