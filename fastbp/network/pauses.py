"""While a pass waits for a user's loss, layer or schedule, that code may call the same network.

So does expanding a model for new sizes, as that calls a user's layer to find its shape.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Tensor


class Pauses:
    """Tells such calls that they must leave the waiting pass's memory alone. Used under the network's lock."""

    def __init__(self) -> None:
        self.current: object | None = None  # a new one for each pause

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        outer = self.current
        try:
            self.current = object()
            result = function(*arguments)
            self.current = outer  # twice, since Ctrl-C can cut a finally block short
        finally:
            self.current = outer
        return result


class PausingPlan(Plan):
    """A plan whose every call of Python is a pause."""

    pauses: Pauses

    def python(
        self, function: Callable[..., None], inputs: Sequence[Tensor] = (), outputs: Sequence[Tensor] = ()
    ) -> None:
        super().python(partial(self.pauses.call, function), inputs, outputs)
