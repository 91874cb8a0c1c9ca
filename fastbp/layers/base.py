"""What a layer is: settings, and a method that adds nodes to a graph. It holds no weights and schedules nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from fastbp.graph.symbolic import Symbolic, current
from fastbp.graph.values import Shape
from fastbp.layers.pytorch_calls import refuse_pytorch_call
from fastbp.support.checks import array_name
from fastbp.support.components import Component, Describer


class Weight(NamedTuple):
    """An array that a layer asks for."""

    shape: Shape
    initial: Callable[[np.random.Generator], np.ndarray | float]
    is_learned: bool = True  # or else a running statistic

    @staticmethod
    def uniform(shape: Shape, fan_in: int) -> Weight:
        bound = fan_in**-0.5
        return Weight(shape, partial(np.random.Generator.uniform, low=-bound, high=bound, size=shape))

    @staticmethod
    def filled(shape: Shape, value: np.ndarray | float, is_learned: bool = True) -> Weight:
        return Weight(shape, lambda _: value, is_learned)


class Scope(Protocol):
    """One layer's place in one network."""

    def weight(self, key: str, weight: Weight) -> Symbolic:
        """The same array for every call of the layer at this place."""

    def chain(self, layers: Sequence[Layer], x: Symbolic, branch: str = "") -> Symbolic:
        """Applies inner layers in order."""


@dataclass(frozen=True, eq=False)
class Layer(Component):
    """Every layer takes `name=`, which names its arrays and serves in `freeze` and `extract`.

    In the function of a network, call it on a tensor. Calling one object twice shares its weights.
    """

    name: str | None = field(default=None, kw_only=True, repr=False)

    needs_batch: ClassVar[bool] = True  # or else it also takes a Parameter
    takes_ids: ClassVar[bool] = False  # or else whole numbers are converted for it

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        if Component.built_in.get(cls.__name__) is cls:  # a subclass may take other arguments
            cls._refuse_slips(arguments, keywords)
        return super().__new__(cls)

    @classmethod
    def _refuse_slips(cls, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        """Raises ValueError for a call that is unlikely to mean what it says."""
        if arguments and isinstance(arguments[0], Symbolic):
            raise ValueError(f"make the layer first, and then call it on the tensor: {cls.__name__}(…)(t)")
        refuse_pytorch_call(cls, arguments, keywords)
        if keywords.get("name") is not None:
            array_name(keywords["name"])

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Checks the settings, but takes them at their word: a saved network was trained with them, slips and all."""
        if cls.is_base():
            raise TypeError("it is only a base class")
        layer = object.__new__(cls)
        cls.__init__(layer, **settings)
        return layer

    @classmethod
    def is_base(cls) -> bool:
        return cls.apply is Layer.apply

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in super().settings().items() if key != "name"}

    def saved_settings(self, describer: Describer) -> dict[str, Any]:
        return super().saved_settings(describer) | ({"name": self.name} if self.name else {})

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        state.pop("_sliding", None)  # format 1 held this beside the settings that it follows from
        vars(self).update(state)

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def array_prefix(self) -> str | None:
        return None if self.name is None else array_name(self.name)

    def __call__(self, x: Any) -> Any:
        if not isinstance(x, Symbolic):
            raise ValueError(
                f"{self.kind} takes one symbolic tensor, within the function of a network, but got "
                f"{type(x).__name__}. For arrays, build a Network and call predict"
            )
        return current().call(self, x)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        """Raises ValueError if the layer cannot take this shape."""
        raise NotImplementedError


class Composite(Layer):
    """A layer that is made of others."""

    takes_ids = True  # for those inside it


class OwnLayer(Layer):
    """A user's code. Its name is what a file knows it by, so its arrays go by its position."""

    saved_by_name = True

    @property
    def kind(self) -> str:
        return str(self.name)

    @property
    def array_prefix(self) -> None:
        return None


def check_channels(x: Symbolic) -> None:
    if not x.value.shape:
        raise ValueError("expected samples with at least one axis, got single numbers: add one with t[:, None]")


def check_positions(x: Symbolic) -> None:
    if x.ndim < 3:
        raise ValueError(f"expected samples with an axis before the channels, got {x.value.shape}")


def known_channels(x: Symbolic) -> int:
    """The size of the last axis, on which weights depend."""
    check_channels(x)
    if x.sizes[-1] is None:
        raise ValueError(f"the last axis of {x.value} must have a fixed size, for the weights depend on it")
    return x.shape[-1]
