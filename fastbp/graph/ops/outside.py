"""Ops that reach outside the graph: to the caller's memory, or to a user's Python."""

from collections.abc import Callable, Sequence

from fastbp.graph.values import Op, Value
from fastbp.runtime.symbols import Reference


class Load(Op):
    """Each step's rows of the array that a run's input points to, which holds numbers of `source_type`.

    If it `may_borrow`, the rows come in order and outlive this section, so those of the right type need no copy.
    """

    def __init__(self, name: str, like: Value, source_type: str | None, may_borrow: bool) -> None:
        self.name = name
        self.like = like
        self.source_type = source_type
        self.may_borrow = may_borrow

    def infer(self) -> Sequence[Value]:
        return [self.like.like()]


class Store(Op):
    """Writes its input to the target. If it `awaits_checks`, it does so only once the run is known to be good."""

    has_effect = True

    def __init__(self, target: Reference, awaits_checks: bool = False) -> None:
        self.target = target
        self.awaits_checks = awaits_checks

    def infer(self, x: Value) -> Sequence[Value]:
        return []


class StartSection(Op):
    """What follows is launched by itself, later and perhaps many times."""

    has_effect = True

    def __init__(self, name: str) -> None:
        self.name = name

    def infer(self) -> Sequence[Value]:
        return []


class CallPython(Op):
    """inputs → values like `outputs`, which `function(context, step, *inputs, *outputs)` fills in, as arrays.

    `gradient` is a function of the same form, from (δ, *inputs) to the gradients of all the inputs.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., None],
        outputs: Sequence[Value],
        gradient: Callable[..., None] | None = None,
    ) -> None:
        self.name = name
        self.function = function
        self.outputs = outputs
        self.gradient = gradient

    def infer(self, *inputs: Value) -> Sequence[Value]:
        return [value.like() for value in self.outputs]
