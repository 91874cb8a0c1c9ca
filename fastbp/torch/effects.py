"""What the calls of a graph do to their arguments.

Names do not tell: `F.relu6(h, True)` overwrites h. So each call is rehearsed on tensors that hold no data, and the
schemas of the operators that it reaches say what they write.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastbp.torch.nodes import call, example, memory_of, name_of, stand_in, tensors_in


@dataclass
class Effects:
    """The operators that one call reaches, and the memories that it changes."""

    operators: set[str] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    statistics: set[int] = field(default_factory=set)  # which batch norm writes too
    reshaped: set[int] = field(default_factory=set)  # their tensors get other sizes or strides
    is_opaque: bool = False  # no operator shows what it does


class _Observer(TorchDispatchMode):
    """Notes what operators do to the stand-ins for these examples."""

    def __init__(self, stand_ins: Sequence[torch.Tensor], examples: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.effects = Effects()
        self._memories = {memory_of(new): memory_of(old) for new, old in zip(stand_ins, examples, strict=True)}

    def _behind(self, arguments: Any) -> set[int]:
        memories = [memory_of(each) for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        return {self._memories[memory] for memory in memories if memory in self._memories}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        parameters, effects = operator._schema.arguments, self.effects
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | (kwargs or {})
        written = self._behind([given.get(parameter.name) for parameter in parameters if parameter.is_write])
        effects.operators.add(operator.overloadpacket.__name__.removesuffix("_"))
        effects.written |= written
        if torch.Tag.inplace_view in operator.tags:
            effects.reshaped |= written
        if operator is torch.ops.aten.native_batch_norm.default and given["training"]:
            effects.statistics |= self._behind([given["running_mean"], given["running_var"]])
        return operator(*args, **kwargs or {})


def rehearse(node: Node) -> Effects:
    examples = tensors_in(*node.all_input_nodes)
    unknown = Effects(written={*map(memory_of, examples)}, is_opaque=True)
    if not (examples or tensors_in(node)):
        return Effects()
    try:
        with FakeTensorMode(), torch.no_grad(), torch.inference_mode(False):
            values = {source: stand_in(example(source)) for source in node.all_input_nodes}
            stand_ins = [value for value in tree_leaves([*values.values()]) if isinstance(value, torch.Tensor)]
            with _Observer(stand_ins, examples) as observer:
                call(node, values.__getitem__)
    except Exception:  # it needs real data, or runs a graph of its own, so it may write anything
        return unknown
    effects = observer.effects
    effects.operators.discard("device")
    is_in_place = name_of(node).endswith("_") and not name_of(node).endswith("__")
    return unknown if is_in_place and not effects.written else effects  # as `detach_` and `requires_grad_` are
