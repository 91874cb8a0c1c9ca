"""Turns calls of layers into ops and weights, and records those calls as it goes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastbp.graph.geometry import check_size
from fastbp.graph.symbolic import Builder, Refused, Symbolic, emit, real, symbolic
from fastbp.graph.values import Node, Op, Value
from fastbp.layers.base import Composite, Layer, Weight
from fastbp.model.definition import (
    MAX_LAYERS,
    MAX_NESTING,
    MAX_NODES,
    PARAMETERS,
    CallLayer,
    Definition,
    Group,
    Place,
    UseParameter,
)
from fastbp.model.parameter import Parameter
from fastbp.runtime.loops import Label

TOO_LARGE = (
    f"a network may have {MAX_LAYERS:,} layers, nested {MAX_NESTING} deep, and {MAX_NODES:,} operations; "
    "this one has more"
)


class LocatedError(ValueError):
    """It names its layer already."""


@dataclass
class Entry:
    """A layer or a Parameter in a network."""

    place: Place
    kind: str
    layer: Layer | None
    outputs: list[Value] = field(default_factory=list)  # of each call
    arrays: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.place.name} ({self.kind})"


class Included(Composite):
    """Another network, and a copy of its arrays to start from."""

    def __init__(self, definition: Definition, arrays: Mapping[str, np.ndarray], frozen: frozenset[str]) -> None:
        self._settle(definition=definition, arrays=arrays, frozen=frozen)

    definition: Definition
    arrays: Mapping[str, np.ndarray]
    frozen: frozenset[str]

    kind = "Network"

    def apply(self, x: Any, scope: Any) -> Any:
        return scope.expansion.include(self, scope.entry.place, x)


class _Scope(NamedTuple):
    """See `layers.base.Scope`."""

    expansion: Expansion
    entry: Entry

    def weight(self, key: str, weight: Weight) -> Symbolic:
        return self.expansion.weight(self.entry, f"{self.entry.place.name}.{key}", weight)

    def chain(self, layers: Sequence[Layer], x: Symbolic, branch: str = "") -> Symbolic:
        for index, layer in enumerate(layers):
            place = self.entry.place.inner(f"{branch}.{index}" if branch else str(index), layer.array_prefix)
            x = self.expansion.call_at(place, layer, x)
        return x


class Expansion(Builder):
    """`nodes` gets the ops. `steps` gets the same as a definition, with no layer but those that hold no others."""

    def __init__(self) -> None:
        super().__init__()
        self.label = Label("expression", "forward")
        self.steps: list[Node] = []
        self.entries: dict[str, Entry] = {}  # by name
        self.weights: dict[str, tuple[Value, Weight]] = {}
        self.initial: dict[str, np.ndarray] = {}  # of the arrays that do not start at random
        self.frozen: set[str] = set()
        self.includes_networks = False
        self._positions: set[str] = set()
        self._called: dict[int, tuple[Place, Layer, Any]] = {}  # by the id of what a function called, which it keeps
        self._parameters: dict[int, tuple[Value, Parameter]] = {}
        self._depth = 0
        self._is_in_layer = False

    def _record(self, steps: list[Node], node: Node) -> None:
        steps.append(node)
        if len(steps) > MAX_NODES:
            raise LocatedError(TOO_LARGE)

    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        outputs = super().add(op, inputs)
        self._record(self.nodes, self.nodes.pop())
        if not self._is_in_layer:
            self._record(self.steps, self.nodes[-1])
        return outputs

    def _entry(self, place: Place, kind: str, layer: Layer | None) -> Entry:
        if entry := self.entries.get(place.name):
            if entry.place != place or not (
                entry.layer is layer or (isinstance(layer, Group) and entry.layer == layer)
            ):
                raise LocatedError(
                    f"{entry.kind} {entry.place.position} and {kind} {place.position} are both named {place.name!r}"
                )
            return entry
        if place.position in self._positions:
            raise LocatedError(f"two layers have the position {place.position}")
        if len(self.entries) >= MAX_LAYERS:
            raise LocatedError(TOO_LARGE)
        self._positions.add(place.position)
        return self.entries.setdefault(place.name, Entry(place, kind, layer))

    def weight(self, entry: Entry, name: str, weight: Weight) -> Symbolic:
        if name not in entry.arrays:
            if name in self.weights:
                raise ValueError(f"two arrays would be named {name!r}")
            check_size(weight.shape, name.removeprefix(f"{entry.place.name}."))
            self.weights[name] = Value(weight.shape, is_batch=False), weight
            entry.arrays.append(name)
        value, _ = self.weights[name]
        if value.shape != weight.shape:
            raise ValueError(
                f"it is shared, but this call needs {name} of shape {weight.shape}, and an earlier one {value.shape}"
            )
        return self.wrap(value)

    def _parameter(self, place: Place, shape: Any) -> Symbolic:
        entry = self._entry(place, "Parameter", None)
        tensor = self.weight(entry, place.name, Weight.filled(shape, 0))
        self._record(self.steps, Node(UseParameter(place, shape), (), (tensor.value,), self.label))
        return tensor

    def value_of(self, tensor: Symbolic) -> Value:
        if not isinstance(tensor, Parameter):
            return super().value_of(tensor)
        if self._is_in_layer:
            raise ValueError("a Parameter can be used in the network's function, but not within a layer")
        if id(tensor) not in self._parameters:
            place = Place.at(f"{PARAMETERS}.{len(self._parameters)}", tensor.name)
            self._parameters[id(tensor)] = self._parameter(place, tensor.shape).value, tensor
            self.initial[place.name] = tensor.initial
        return self._parameters[id(tensor)][0]

    def call(self, called: Any, x: Any) -> Any:
        """For a function's call of a layer or a network, whose position is the number of its first call."""
        if self._is_in_layer:
            raise ValueError("a layer can be called in the network's function, but not within another layer")
        if id(called) not in self._called:
            layer = called if isinstance(called, Layer) else called.as_layer()
            self._called[id(called)] = Place.at(str(len(self._called)), layer.array_prefix), layer, called
        place, layer, _ = self._called[id(called)]
        return self.call_at(place, layer, x)

    def call_at(self, place: Place, layer: Layer, x: Any) -> Any:
        entry = self._entry(place, layer.kind, layer)
        if self._depth > MAX_NESTING:
            raise LocatedError(TOO_LARGE)
        if not isinstance(layer, Included):
            x = self.wrap(self.value_of(symbolic(x) if layer.takes_ids else real(x)))
        outer_label, self.label = self.label, Label(entry.title, "forward")
        self._depth += 1
        self._is_in_layer = not isinstance(layer, Composite)
        try:
            if isinstance(x, Symbolic) and layer.needs_batch and not x.value.is_batch:
                raise ValueError(f"expected a batch, got an array of shape {x.shape} that no input leads to")
            y = layer.apply(x, _Scope(self, entry))
        except LocatedError:
            raise
        except ValueError as error:
            raise LocatedError(f"layer {entry.title}: {error}") from error
        finally:
            self.label = outer_label
            self._depth -= 1
            self._is_in_layer = False
        self._note_call(entry, layer, x, y)
        return y

    def _note_call(self, entry: Entry, layer: Layer, x: Any, y: Any) -> None:
        outputs = [y] if isinstance(y, Symbolic) else y.values() if isinstance(y, dict) else y
        for output in outputs:
            entry.outputs.append(output.value)
            call = CallLayer(entry.place, Group(layer.kind) if isinstance(layer, Composite) else layer)
            source = output if isinstance(layer, Composite) else x
            self._record(self.steps, Node(call, (source.value,), (output.value,), self.label))

    def replay(self, definition: Definition, inputs: Sequence[Symbolic], outer: Place | None = None) -> list[Symbolic]:
        tensors = dict(zip(definition.inputs, inputs, strict=True))

        def tensor_of(value: Value) -> Symbolic:
            return self.wrap(value) if value.constant is not None else tensors[value]

        for op, sources, (result, *_), _ in definition.nodes:
            operands = [*map(tensor_of, sources)]
            if isinstance(op, CallLayer):
                tensors[result] = self.call_at(op.place.within(outer), op.layer, *operands)
            elif isinstance(op, UseParameter):
                tensors[result] = self._parameter(op.place.within(outer), op.shape)
            else:
                tensors[result] = _emit_again(op, operands)
        return [*map(tensor_of, definition.outputs)]

    def include(self, network: Included, place: Place, x: Any) -> Any:
        definition = network.definition
        structure, is_used = definition.input_structure, definition.read_inputs
        inputs = []
        for given, expected, name in zip(
            structure.split_used(x, "its input", is_used), definition.inputs, structure.names("its input"), strict=True
        ):
            inputs.append(self.wrap(expected.like()) if given is None else symbolic(given))
            if len(inputs[-1].value.shape) != len(expected.shape):
                raise ValueError(f"expected {name} to have samples of {expected.shape}, got {inputs[-1].value.shape}")
        known = len(self.weights)
        outputs = self.replay(definition, inputs, place)
        for name, own_name in zip(list(self.weights)[known:], network.arrays, strict=False):
            array = self.initial[name] = network.arrays[own_name]
            if array.shape != self.weights[name][0].shape:
                raise ValueError(
                    f"its {own_name} has shape {array.shape}, but this input needs {self.weights[name][0].shape}"
                )
        self.frozen.update(Place.at(name).within(place).name for name in network.frozen)
        self.includes_networks = True
        return definition.output_structure.join(outputs)


def _emit_again(op: Op, operands: Sequence[Symbolic]) -> Symbolic:
    """What suited open sizes may not suit those of a call."""
    try:
        return emit(op, *operands)
    except ValueError as error:
        raise Refused(f"{op.title} of {' and '.join(repr(x.value) for x in operands)}", str(error)) from None
