"""The start of every program on a network: its inputs loaded, and its graph written out on its own arrays."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fastbp.data.rows import SPARSE, Stretch
from fastbp.graph.modes import Mode
from fastbp.graph.ops.linear import MatMul
from fastbp.graph.ops.tables import TableGradient
from fastbp.graph.rewrites import join_lookups
from fastbp.graph.symbolic import Symbolic
from fastbp.graph.values import Graph, Value
from fastbp.lowering.job import Job
from fastbp.network.engine import Engine, Found, Inputs
from fastbp.network.gradient_guard import Marks
from fastbp.network.pauses import PausingPlan
from fastbp.runtime.loops import Label
from fastbp.runtime.program import numbered
from fastbp.runtime.symbols import Reference, reference

Seeds = Iterable[tuple[Symbolic, Symbolic]]


def supply(pointers: dict[str, int], engine: Engine, inputs: Inputs, stretch: Stretch) -> list[Any]:
    """Sets the pointers that a `NetworkJob` loads from. Returns what must live through the run."""
    pairs = zip(inputs.arrays, inputs.model.graph.inputs, strict=True)
    return [rows.supply(pointers, rows.name, stretch, value.kind.dtype(engine.arrays.dtype)) for rows, value in pairs]


def _check_sparse(graph: Graph, x: Value) -> None:
    readers = [node for node in graph.nodes if x in node.inputs]
    if len(x.shape) != 1 or x in graph.outputs or not all(isinstance(node.op, MatMul) for node in readers):
        raise ValueError("sparse input needs a network that starts with a Dense layer on flat samples")


class NetworkJob(Job):
    def __init__(self, engine: Engine, inputs: Inputs, batch: int, folds_constants: bool = False) -> None:
        settings, self._arrays = engine.settings, engine.arrays
        plan = PausingPlan(engine.sizing(inputs.model, batch), engine.arrays.dtype, settings.precision, folds_constants)
        plan.pauses = engine.pauses
        super().__init__(plan, reference(engine.arrays.random_state), settings.fuses)
        self._engine = engine
        self._inputs = inputs
        self._values = reference(engine.arrays.values)

    def network(self, is_training: bool, may_borrow: bool) -> list[Symbolic]:
        """Adds the forward pass, and returns the outputs."""
        arrays, model = self._arrays, self._inputs.model
        self.label = Label("input", "forward")
        self.inputs = []
        for rows, value in zip(self._inputs.arrays, model.graph.inputs, strict=True):
            if rows.in_place_type == SPARSE:
                _check_sparse(model.graph, value)
            self.inputs.append(self.load(rows.name, value, rows.in_place_type, may_borrow))
        self.weights = {
            name: self.given(arrays.pointer(self._values, name), slot.shape) for name, slot in arrays.slots.items()
        }
        if {name: x.shape for name, x in self.weights.items()} != {name: w.shape for name, w in model.weights.items()}:
            raise ValueError(f"inputs of {model.input_shapes} would need weights of other shapes")
        fixed = {name for name, owner in model.owners.items() if owner in self._engine.settings.frozen}
        outputs, self._statistics = self.forward(model.graph, self.inputs, self.weights, Mode(is_training, fixed))
        return outputs

    def deliver_outputs(self, outputs: list[Symbolic]) -> None:
        for number, output in enumerate(outputs):
            self.deliver(output, numbered("output", number))

    def commit_statistics(self) -> None:
        self.commit((values, self._arrays.pointer(self._values, name)) for name, values in self._statistics.items())

    def backward(
        self, seeds: Seeds, flat: Reference, others: Mapping[int, Symbolic], marks: Marks
    ) -> tuple[Found, dict[Any, Symbolic]]:
        """Stores the trainable parameters' gradients in a flat array. Returns also those of the `others`.

        Tables that have `marks` there get only the rows that were looked up.
        """
        trainable = self._engine.trainable
        gradients = self.gradients(seeds, {**{name: self.weights[name] for name in trainable}, **others})
        reached = tuple(name for name in trainable if name in gradients)
        self.nodes = join_lookups(self.nodes, [])
        marked = {gradients[name].value: marks[name] for name in reached if name in marks}
        for number, (op, _, outputs, _) in enumerate(self.nodes):
            if isinstance(op, TableGradient):
                self.nodes[number] = self.nodes[number]._replace(op=replace(op, marks=marked.get(outputs[0])))
        for name in reached:
            self.store(gradients[name], self._arrays.pointer(flat, name))
        return Found(trainable, trainable if reached == trainable else reached), gradients
