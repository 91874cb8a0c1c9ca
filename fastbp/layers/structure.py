"""Layers that reshape, branch and join."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fastbp.graph.ops.shapes import Concatenate, View
from fastbp.graph.symbolic import Symbolic, channels_first, channels_last, emit, real
from fastbp.graph.values import Shape
from fastbp.layers.base import Composite, Layer, Scope
from fastbp.support.checks import flag, whole_number


def layer_list(layers: object, name: str) -> tuple[Layer, ...]:
    """A network stands for its layers and their present weights."""
    if not isinstance(layers, list | tuple):
        raise ValueError(f"{name} must be a list of layers, got {layers!r}")
    found = tuple(layer.as_layer() if hasattr(type(layer), "as_layer") else layer for layer in layers)
    for index, layer in enumerate(found):
        if not isinstance(layer, Layer):
            hint = f": write {layer.__name__}()" if isinstance(layer, type) and issubclass(layer, Layer) else ""
            raise ValueError(f"{name}[{index}] must be a layer, got {layer!r}{hint}")
    return found


def _agree(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second, strict=True))


@dataclass(frozen=True)
class Flatten(Layer):
    """(…) → (n,), in channels-last order or, with `channels_first`, in the order that PyTorch would give."""

    channels_first: bool = field(default=False, kw_only=True)

    takes_ids = True

    def __post_init__(self) -> None:
        flag(self.channels_first, "channels_first")

    def _new_shape(self) -> Shape:
        return (-1,)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        *positions, channels = shape = self._new_shape()
        if not self.channels_first or x.ndim < 2:
            return emit(View(shape), x)
        return channels_last(emit(View((channels, *positions)), channels_first(x)))


@dataclass(frozen=True)
class Reshape(Flatten):
    """Gives each sample this shape, in which one size may be −1.

    With `channels_first`, elements go where PyTorch would put them, with the channels first on both sides.
    """

    shape: Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.shape if isinstance(self.shape, tuple | list) else [self.shape]
        self._settle(shape=tuple(whole_number(size, "shape", least=-1) for size in sizes))
        if not self.shape or 0 in self.shape or self.shape.count(-1) > 1:
            raise ValueError(f"shape must hold positive sizes and at most one -1, got {self.shape}")

    def _new_shape(self) -> Shape:
        return tuple(self.shape)


@dataclass(frozen=True, init=False)
class Sequential(Composite):
    """Layers in order, as one. Calling the same `Sequential` twice shares all of their weights."""

    layers: Sequence[Layer]

    def __init__(self, layers: Any = (), *more: Layer, name: str | None = None) -> None:
        is_list = isinstance(layers, list | tuple) and not more
        self._settle(layers=layer_list(layers if is_list else (layers, *more), "layers"), name=name)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return scope.chain(self.layers, x)


@dataclass(frozen=True)
class Residual(Composite):
    """body(x) + shortcut(x), for two lists of layers. With no shortcut, body(x) + x."""

    body: Sequence[Layer]
    shortcut: Sequence[Layer] | None = None

    def __post_init__(self) -> None:
        self._settle(body=layer_list(self.body, "body"), shortcut=layer_list(self.shortcut or (), "shortcut"))

    def branches(self) -> dict[str, Sequence[Layer]]:
        return {"body": self.body, "shortcut": self.shortcut or ()}

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        body, shortcut = (scope.chain(layers, x, key) for key, layers in self.branches().items())
        if not _agree(body.sizes, shortcut.sizes):
            shapes = shortcut.value.shape, body.value.shape
            raise ValueError("expected the body to give the shortcut's shape, {}, got {}".format(*shapes))
        return body + shortcut


@dataclass(frozen=True, init=False)
class Concat(Composite):
    """Runs each list of layers on the input and joins the results on the last axis. An empty list passes it on."""

    lists: Sequence[Sequence[Layer]]

    def __init__(self, *branches: Sequence[Layer], name: str | None = None) -> None:
        self._settle(lists=tuple(layer_list(layers, f"branch {i}") for i, layers in enumerate(branches)), name=name)
        if not self.lists:
            raise ValueError("Concat needs at least one list of layers")

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Concat:
        return cls(*settings.get("lists", ()), name=settings.get("name"))

    def branches(self) -> dict[str, Sequence[Layer]]:
        return {f"branches.{index}": layers for index, layers in enumerate(self.lists)}

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        pieces = [real(scope.chain(layers, x, key)) for key, layers in self.branches().items()]
        if not all(_agree(piece.sizes[:-1], pieces[0].sizes[:-1]) for piece in pieces):
            shapes = tuple(piece.value.shape for piece in pieces)
            raise ValueError(f"expected branches that differ only in the last axis, got {shapes}")
        return emit(Concatenate(pieces[0].ndim - 2), *pieces)
