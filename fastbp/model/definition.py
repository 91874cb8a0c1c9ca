"""A network as its user wrote it: a graph whose nodes are calls of layers and NumPy's operations. Files hold this.

It has no sizes but its inputs', so it can be expanded again for other ones, with no need of the user's function.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fastbp.data.structure import SINGLE, Structure
from fastbp.graph.symbolic import Symbolic
from fastbp.graph.values import Node, Op, Shape, Value, count_readers
from fastbp.layers.base import Layer, Scope
from fastbp.runtime.loops import Label

MAX_NESTING = 32
MAX_LAYERS = 10_000
MAX_NODES = 100_000
PARAMETERS = "parameters"  # the position under which those of a function are numbered


class Place(NamedTuple):
    position: str  # "3.body.0"
    name: str  # with which its arrays' names start: its position, unless it or a layer around it is named

    @staticmethod
    def at(position: str, name: str | None = None) -> Place:
        return Place(position, name or position)

    def inner(self, key: str, name: str | None = None) -> Place:
        return Place(f"{self.position}.{key}", name or f"{self.name}.{key}")

    def within(self, outer: Place | None) -> Place:
        """Its place once its network is part of another."""
        if outer is None:
            return self
        is_automatic = self.name[0].isdigit() or self.name.startswith(f"{PARAMETERS}.")
        return Place(f"{outer.position}.{self.position}", f"{outer.name}.{self.name}" if is_automatic else self.name)


class CallLayer(Op):
    def __init__(self, place: Place, layer: Layer) -> None:
        self.place = place
        self.layer = layer


class UseParameter(Op):
    def __init__(self, place: Place, shape: Shape) -> None:
        self.place = place
        self.shape = shape


@dataclass(frozen=True)
class Group(Layer):
    """Marks the output of a composite layer, once its inner layers are nodes of their own."""

    title: str

    needs_batch = False
    takes_ids = True

    @property
    def kind(self) -> str:
        return self.title

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        return x


class Definition(NamedTuple):
    input_structure: Structure
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    output_structure: Structure
    outputs: Sequence[Value]

    @staticmethod
    def chain(layers: Sequence[Layer], input_shape: Shape) -> Definition:
        """Each position has its own weights, even where one object stands twice."""
        values = [Value(input_shape), *(Value(()) for _ in layers)]
        calls = [CallLayer(Place.at(str(index), layer.array_prefix), layer) for index, layer in enumerate(layers)]
        nodes = [Node(call, (x,), (y,), Label()) for call, x, y in zip(calls, values, values[1:], strict=False)]
        return Definition(SINGLE, values[:1], nodes, SINGLE, values[-1:])

    @property
    def read_inputs(self) -> list[bool]:
        """The others, such as those that `extract` has cut off, may be left out."""
        read = count_readers(self.nodes, self.outputs)
        return [value in read for value in self.inputs]

    @property
    def layers(self) -> tuple[Layer, ...]:
        """In the order of their first calls."""
        by_place = {node.op.place: node.op.layer for node in self.nodes if isinstance(node.op, CallLayer)}
        return tuple(layer for layer in by_place.values() if not isinstance(layer, Group))
