"""The table of rules, and what they may ask of the reader that calls them."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from fastbp.graph.symbolic import Symbolic
from fastbp.layers.base import Layer
from fastbp.torch.held import Dims, Held, require

type Weights = Mapping[str, tuple[Held, Dims]]  # by a layer's names for them, each with the order in which it takes it

RULES: dict[str, Callable[..., Any]] = {}
READER: ContextVar[Any] = ContextVar("reader")


def rule[Rule: Callable[..., Any]](*names: str) -> Callable[[Rule], Rule]:
    """Registers it for all overloads of these operators."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def calling(layer: Layer, weight_order: Dims = (0,), **weights: Held | None) -> Callable[[Symbolic], Symbolic]:
    """The layer as a function. `weight_order` is for "weight", and all other arrays have one dim."""
    given = {key: (w, weight_order if key == "weight" else (0,)) for key, w in weights.items() if w is not None}
    require(not any(w.is_batch for w, _ in given.values()), "its weights come from the batch")

    def function(x: Symbolic) -> Symbolic:
        require(x.value.is_batch or not layer.needs_batch, "it has no batch of samples")
        return READER.get().apply(layer, x, given)

    return function
