"""A network's layers bound to their shapes and names, and its arrays."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastbp.data import as_numbers
from fastbp.geometry import check_size
from fastbp.layers.base import Layer, Parameter, Shape
from fastbp.parts import name_of
from fastbp.passes.reductions import padded
from fastbp.runtime.layout import aligned_zeros
from fastbp.runtime.symbols import Reference, reference

MAX_NESTING = 32
MAX_LAYERS = 10_000
WEIGHT_WORK = 4  # reading a weight takes as long as this many multiply-adds, however small the batch


@dataclass(frozen=True)
class Node:
    name: str  # its position: "3.body.0"
    layer: Layer
    output_shape: Shape
    parameters: dict[str, Parameter]
    branches: dict[str, list["Node"]]

    @property
    def title(self) -> str:
        return f"{self.name} ({name_of(self.layer)})"


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for branch in node.branches.values():
            yield from walk(branch)


def bind(layers: Sequence[Layer], input_shape: Shape) -> list[Node]:
    """Works out every shape, and allocates nothing."""
    count = 0

    def chain(layers: Sequence[Layer], shape: Shape, prefix: str, depth: int) -> list[Node]:
        nonlocal count
        count += len(layers)
        if depth > MAX_NESTING or count > MAX_LAYERS:
            raise ValueError(f"a network may have {MAX_LAYERS:,} layers, nested {MAX_NESTING} deep; this one has more")
        nodes = []
        for index, layer in enumerate(layers):
            name = f"{prefix}{index}"
            branches = {
                key: chain(inner, shape, f"{name}.{key}.", depth + 1) for key, inner in layer.branches().items()
            }
            try:
                branch_shapes = [branch[-1].output_shape if branch else shape for branch in branches.values()]
                output_shape = layer.output_shape(shape, *branch_shapes)
                parameters = layer.parameters(shape)
                for what, size in [("the output", output_shape), *((key, p.shape) for key, p in parameters.items())]:
                    check_size(size, what)
            except ValueError as error:
                raise ValueError(f"layer {name} ({name_of(layer)}): {error}") from error
            nodes.append(Node(name, layer, output_shape, parameters, branches))
            shape = output_shape
        return nodes

    check_size(input_shape, "the input")
    return chain(layers, input_shape, "", 0)


def named_parameters(nodes: Sequence[Node]) -> dict[str, Parameter]:
    return {f"{node.name}.{key}": parameter for node in walk(nodes) for key, parameter in node.parameters.items()}


def checked_arrays(arrays: Mapping[str, Any], shapes: Mapping[str, Shape], what: str) -> dict[str, np.ndarray]:
    """The arrays, if they are exactly those of `shapes`. Otherwise the error names every one that is not."""
    if not isinstance(arrays, Mapping):
        raise ValueError(f"{what} must be a dict of arrays by name, got {type(arrays).__name__}")
    found = {name: as_numbers(arrays[name], name) for name in shapes if name in arrays}
    problems = [f"{name} is missing" for name in shapes if name not in arrays]
    problems += [f"{name} is not expected" for name in arrays if name not in shapes]
    problems += [
        f"{name} has shape {a.shape}, not {shapes[name]}" for name, a in found.items() if a.shape != shapes[name]
    ]
    if problems:
        raise ValueError(f"{what} does not fit the network: {'; '.join(problems)}")
    return found


class Slot(NamedTuple):
    start: int
    shape: Shape

    @property
    def stop(self) -> int:
        """Where the next slot starts: on a new cache line."""
        return self.start + padded(math.prod(self.shape))

    def view(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.start : self.start + math.prod(self.shape)].reshape(self.shape)


class Model:
    """All arrays lie in one flat buffer, the learned ones first, so that an optimizer makes one pass."""

    def __init__(self, layers: Sequence[Layer], input_shape: Shape, dtype: np.dtype) -> None:
        self.input_shape, self.dtype, self.nodes = input_shape, dtype, bind(layers, input_shape)
        self.output_shape = self.nodes[-1].output_shape if self.nodes else input_shape
        parameters, slots, size = named_parameters(self.nodes), {}, 0
        self.learned = [name for name, parameter in parameters.items() if parameter.learned]
        for name in sorted(parameters, key=lambda name: not parameters[name].learned):
            slots[name] = Slot(size, parameters[name].shape)
            size = slots[name].stop
        self.slots = {name: slots[name] for name in parameters}
        self.learned_size = slots[self.learned[-1]].stop if self.learned else 0
        self.values, self.gradients = aligned_zeros(size, dtype), aligned_zeros(self.learned_size, dtype)
        self.random_state = np.zeros(2, np.int64)  # dropout's seed, and the number of training passes so far
        self.set_frozen(frozenset())
        weights = [sum(math.prod(p.shape) for p in node.parameters.values()) for node in walk(self.nodes)]
        self._least_work = WEIGHT_WORK * sum(weights)
        self._sample_work = sum(
            math.prod(node.output_shape[:-1]) * (count + 8 * node.output_shape[-1])
            for node, count in zip(walk(self.nodes), weights, strict=True)
        )

    def work(self, batch: int) -> int:
        """Roughly, the multiply-adds of a forward pass."""
        return max(batch * self._sample_work, self._least_work)

    def initialise(self, rng: np.random.Generator) -> None:
        for name, parameter in named_parameters(self.nodes).items():
            self.slots[name].view(self.values)[...] = parameter.initial(rng)
        self.random_state[0] = rng.integers(2**62)

    def set_frozen(self, layers: frozenset[str]) -> None:
        self.frozen = layers
        self.trainable = tuple(name for name in self.learned if name.rpartition(".")[0] not in layers)

    def sizes(self) -> list[int]:
        """Of one sample of the input and of each layer's output."""
        return [math.prod(shape) for shape in (self.input_shape, *(node.output_shape for node in walk(self.nodes)))]

    def shapes(self, names: Iterable[str]) -> dict[str, Shape]:
        return {name: self.slots[name].shape for name in names}

    def copies(self, flat: np.ndarray, names: Iterable[str]) -> dict[str, np.ndarray]:
        return {name: self.slots[name].view(flat).copy() for name in names}

    def fill(self, flat: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self.slots[name].view(flat)[...] = array

    def pointer(self, flat: np.ndarray, name: str) -> Reference:
        return reference(flat) + self.slots[name].start
