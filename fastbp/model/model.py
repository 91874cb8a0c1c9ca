"""A definition, expanded for certain input sizes: its graph of ops, and the tables of its layers and weights."""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cached_property

import numpy as np

from fastbp.data.structure import SINGLE, Structure
from fastbp.graph.geometry import check_size
from fastbp.graph.ops.elementwise import Broadcast
from fastbp.graph.ops.tables import LookUp
from fastbp.graph.symbolic import emit, real
from fastbp.graph.values import Graph, Kind, Shape, Value, count_readers, pruned
from fastbp.layers.base import OwnLayer
from fastbp.model.cost import cost_of
from fastbp.model.definition import Definition
from fastbp.model.expansion import Entry, Expansion
from fastbp.model.ids import id_limits, only_indices
from fastbp.runtime.sizing import Cost
from fastbp.support.components import behaviour, name_of

INFERENCE_ROWS, INFERENCE_ELEMENTS = 512, 2**23  # limits on a batch, and on its largest tensor


class Model:
    """It allocates no weights. Sizes that are None stay so, and then it tells shapes and names but cannot run."""

    def __init__(self, definition: Definition, input_shapes: Sequence[Shape] | None = None) -> None:
        self.input_shapes = tuple(input_shapes or (value.shape for value in definition.inputs))
        self.input_structure = definition.input_structure
        self.output_structure = definition.output_structure
        self._expand(definition, [Value(shape) for shape in self.input_shapes])
        if indices := only_indices(self.graph):
            self._expand(definition, [x.like(kind=Kind.INDEX if x in indices else None) for x in self.graph.inputs])
        self.output_shapes = tuple(value.shape for value in self.graph.outputs)
        self.has_open_sizes = None in itertools.chain(*self.input_shapes)

    def _expand(self, definition: Definition, inputs: list[Value]) -> None:
        for value in inputs:
            check_size(value.shape, "the input")
        with Expansion() as expansion:
            results = [*map(real, expansion.replay(definition, [*map(expansion.wrap, inputs)]))]
            outputs = [(y if y.value.is_batch else emit(Broadcast(y.shape, True), y)).value for y in results]
        self.graph = Graph(
            inputs, {name: value for name, (value, _) in expansion.weights.items()}, expansion.nodes, outputs
        )
        self.weights = {name: weight for name, (_, weight) in expansion.weights.items()}
        self.entries = sorted(expansion.entries.values(), key=_order)
        self.owners = {name: entry.place.name for entry in self.entries for name in entry.arrays}
        self.flat = definition._replace(inputs=inputs, nodes=expansion.steps, outputs=outputs)
        self.definition = self.flat if expansion.includes_networks else definition  # the one to keep
        self.initial = expansion.initial
        self.initially_frozen = frozenset(expansion.frozen)

    @cached_property
    def cost(self) -> Cost:
        return cost_of(self.graph)

    @cached_property
    def inference_rows(self) -> int:
        values = *self.graph.inputs, *(node.outputs[0] for node in self.graph.nodes)
        largest = max(value.size for value in values if value.is_batch)
        return max(1, min(INFERENCE_ROWS, INFERENCE_ELEMENTS // largest))

    @cached_property
    def id_limits(self) -> dict[Value, np.ndarray]:
        return id_limits(self.graph)

    @cached_property
    def tables(self) -> set[str]:
        """The names of the weights that rows are looked up in."""
        found = {node.inputs[0] for node in self.graph.nodes if isinstance(node.op, LookUp)}
        return {name for name, value in self.graph.weights.items() if value in found}

    @cached_property
    def used_inputs(self) -> list[bool]:
        read = count_readers(pruned(self.graph.nodes, self.graph.outputs), self.graph.outputs)
        return [value in read for value in self.graph.inputs]

    @cached_property
    def _within(self) -> dict[str, frozenset[str]]:
        """For each position or name, and each start of one, the names of the layers there."""
        within: defaultdict[str, set[str]] = defaultdict(set)
        for entry in self.entries:
            for start in _starts(entry.place.position):
                within[start].add(entry.place.name)
        for entry in self.entries:
            position, name = entry.place
            for start in _starts(name) if name != position else ():
                within[start] |= within[position]
        taken = set(within)
        for entry in self.entries:
            if isinstance(entry.layer, OwnLayer) and entry.kind not in taken:
                within[entry.kind].add(entry.place.name)
        return {key: frozenset(names) for key, names in within.items()}

    def _key(self, given: int | str) -> str:
        if isinstance(given, int) and given < 0:
            given += 1 + max((int(key) for key in self._within if key.isdecimal()), default=-1)
        return str(given)

    def names_within(self, keys: Sequence[int | str]) -> frozenset[str]:
        """Of the layers at these positions or with these names, and those inside them. With no keys, of all."""
        found = frozenset(() if keys else (entry.place.name for entry in self.entries))
        for given in itertools.chain(*(key if isinstance(key, list | tuple) else [key] for key in keys)):
            if (names := self._within.get(self._key(given))) is None:
                raise ValueError(
                    f"there is no layer at position {given!r}, or of that name; print the network to see them"
                )
            found |= names
        return found

    def _output_of(self, given: int | str) -> Value:
        key = self._key(given)
        own = [entry for entry in self.entries if isinstance(entry.layer, OwnLayer) and entry.kind == key]
        entry = next((entry for entry in self.entries if key in entry.place and entry.layer), own[0] if own else None)
        if entry is None:
            raise ValueError(f"there is no layer at position {given!r}, or of that name; print the network to see them")
        return entry.outputs[0]

    def ending_at(self, keys: int | str | Sequence[int | str]) -> Definition:
        """What leads to the first call of this layer or, as a dict, to those of several."""
        is_list = isinstance(keys, list | tuple)
        listed = list(dict.fromkeys(keys)) if isinstance(keys, list | tuple) else [keys]
        outputs = [self._output_of(key) for key in listed]  # type: ignore[arg-type]
        nodes = pruned(self.flat.nodes, outputs)
        structure = Structure.checked([*map(str, listed)], "the list of layers") if is_list else SINGLE
        return self.flat._replace(nodes=nodes, output_structure=structure, outputs=outputs)

    def table(self, frozen: Container[str]) -> str:
        structure = self.input_structure
        rows = [("layer", "output shape", "parameters")]
        rows += [
            (name, str(shape), "") for name, shape in zip(structure.names("input"), self.input_shapes, strict=True)
        ]
        counts = {name: math.prod(weight.shape) * weight.is_learned for name, weight in self.weights.items()}
        for entry in self.entries:
            count = sum(map(counts.__getitem__, entry.arrays))
            mark = " frozen" if count and entry.place.name in frozen else ""
            shape = entry.outputs[0].shape if entry.outputs else self.weights[entry.arrays[0]].shape
            rows.append((entry.title + mark, str(shape), f"{count:,}" if count else ""))
        rows.append(("total", "", f"{sum(counts.values()):,}"))
        left, middle, right = (max(len(row[column]) for row in rows) for column in range(3))
        return "\n".join(f"{a:{left}}  {b:{middle}}  {c:>{right}}".rstrip() for a, b, c in rows)

    def check_own_names(self) -> None:
        """A file knows a user's layer by its name alone, so a name must stand for one behaviour."""
        first_by_name: dict[str, Entry] = {}
        for entry in self.entries:
            if entry.layer and entry.layer.saved_by_name:
                first = first_by_name.setdefault(name_of(entry.layer), entry)
                if first.layer is not entry.layer and behaviour(first.layer) != behaviour(entry.layer):
                    raise ValueError(
                        f"layers {first.place.name} and {entry.place.name} differ, but both are named {entry.kind!r}, "
                        "so a file would load them as one: give each its own name, or use one object for both"
                    )


def _starts(name: str) -> Iterable[str]:
    return itertools.accumulate(name.split("."), "{}.{}".format)


def _order(entry: Entry) -> list[tuple[bool, int, str]]:
    return [(not word.isdecimal(), len(word) * word.isdecimal(), word) for word in entry.place.position.split(".")]
