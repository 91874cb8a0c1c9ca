"""Takes a tensor through a model's layers into a plan, fusing each activation into the layers beside it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastbp.data import SPARSE, read_batch
from fastbp.kernels import copying
from fastbp.kernels.activations import Elementwise, Nonlinearity
from fastbp.kernels.batch_norm import PerChannel
from fastbp.layers.activations import ElementwiseLayer, ReLU
from fastbp.layers.base import Backward, Layer, Shape
from fastbp.layers.linear import Dense
from fastbp.layers.normalisation import BatchNorm
from fastbp.layers.pooling import MaxPool2d
from fastbp.model import Model, Node, walk
from fastbp.passes.elementwise import NOTHING, Epilogue, activate, activate_keeping_signs, hadamard
from fastbp.runtime.plan import Label, Plan
from fastbp.runtime.symbols import Reference, Tensor, reference


class Record(NamedTuple):
    """What backward must do for one layer: its own calls, or an activation's Hadamard step."""

    node: Node
    shape: Shape  # of its output
    undo: Backward | Epilogue


class Tracer:
    def __init__(self, plan: Plan, model: Model, training: bool) -> None:
        self.plan, self.model, self.training = plan, model, training
        self.trainable = set(model.trainable) if training else set()
        self.statistics: list[tuple[str, Reference]] = []
        self.random_layers = 0

    def weight(self, name: str) -> Reference:
        return self.model.pointer(self.model.values, name)

    def gradient(self, name: str) -> Reference:
        return self.model.pointer(self.model.gradients, name)

    def random_state(self) -> Reference:
        return reference(self.model.random_state)

    def _label(self, node: Node, phase: str) -> None:
        self.plan.label = Label(node.title, phase)

    def network(self, source_type: str | None, borrow: bool = False) -> tuple[Tensor, Backward]:
        """As `chain`, for all the layers, on the input "x", as `read_batch` gives it."""
        nodes, self.plan.label = self.model.nodes, Label("input", "forward")
        if source_type == SPARSE and not (
            nodes and isinstance(nodes[0].layer, Dense) and len(self.model.input_shape) == 1
        ):
            raise ValueError("sparse input needs a network that starts with a Dense layer on flat samples")
        return self.chain(nodes, read_batch(self.plan, "x", self.model.input_shape, source_type, borrow))

    def chain(self, nodes: Sequence[Node], x: Tensor) -> tuple[Tensor, Backward]:
        """Adds the forward calls. The function that comes with the output adds the backward ones."""
        waiting, records, input_shape = _pool_before_relu(nodes), [], x.shape
        while waiting:
            node = waiting.pop(0)
            self._label(node, "forward")
            if isinstance(node.layer, ElementwiseLayer):
                x, gate = self._activate(node.layer.nonlinearity(), x, is_last=not waiting)
                records.append(Record(node, x.shape, gate))
                continue
            norm = self._absorbed_norm(node, waiting)
            fused = _fusable(waiting[0].layer) if waiting and node.layer.applies_activation else None
            y, backward = node.layer.forward(Site(self, node, fused.value if fused else None, norm), x)
            x = y.reshape(node.output_shape)
            if backward:
                records.append(Record(node, x.shape, backward))
            if fused:
                records.append(Record(waiting.pop(0), x.shape, Epilogue(None, fused.saved_slope, x)))
        return x, lambda delta, gate: self._backward(records, delta, gate).reshape(input_shape)

    def _activate(self, f: Nonlinearity, z: Tensor, is_last: bool) -> tuple[Tensor, Epilogue]:
        """An activation in a call of its own, and its Hadamard step."""
        if self.training and f.sign_suffices and is_last:  # no later layer would keep the output anyway
            a, saved = activate_keeping_signs(self.plan, z, f.value)
        elif self.training and not f.saves_output:
            a, saved = activate(self.plan, z, f.value, slope=f.slope)
        else:
            a = saved = activate(self.plan, z, f.value)[0]
        return a, Epilogue(None, f.saved_slope, saved)

    def _absorbed_norm(self, node: Node, waiting: list[Node]) -> PerChannel | None:
        """Takes a batch norm off the waiting list, if it can be folded into this layer's weights once and for all."""
        if self.plan.keeps_weights and node.layer.absorbs_norm and waiting and isinstance(waiting[0].layer, BatchNorm):
            return waiting[0].layer.running_affine(Site(self, waiting.pop(0)), node.output_shape[-1])
        return None

    def _learns(self, node: Node) -> bool:
        return any(f"{inner.name}.{key}" in self.trainable for inner in walk([node]) for key in inner.parameters)

    def _backward(self, records: list[Record], delta: Tensor, last_gate: Epilogue | None) -> Tensor:
        start = 0 if last_gate else next((i for i, r in enumerate(records) if self._learns(r.node)), len(records))
        waiting = records[start:]
        while waiting:
            node, shape, undo = waiting.pop()
            self._label(node, "backward")
            if isinstance(undo, Epilogue):
                delta = hadamard(self.plan, delta, undo)
                continue
            gate = NOTHING if waiting or last_gate else None
            if node.layer.applies_gate and waiting and isinstance(below := waiting[-1].undo, Epilogue):
                gate = below
                waiting.pop()
            delta = undo(delta.reshape(shape), gate)
        return hadamard(self.plan, delta, last_gate) if last_gate else delta

    def commit(self) -> None:
        """Adds the calls that move the running statistics and dropout on. A barrier must part them from every check."""
        for name, values in self.statistics:
            self.plan.after(1).call(copying.copy, values, self.weight(name), math.prod(self.model.slots[name].shape))
        if self.random_layers:
            self.plan.after(1).call(copying.count_up, self.random_state() + 1)


def _fusable(layer: Layer) -> Nonlinearity | None:
    """The other activations must save their slopes, and are costly enough to run faster in a loop of their own."""
    f = layer.nonlinearity() if isinstance(layer, ElementwiseLayer) else None
    return f if f and f.saves_output else None


def _pool_before_relu(nodes: Sequence[Node]) -> list[Node]:
    """The two commute, in value and gradient. This way round, backward needs nothing of the unpooled size."""
    order = list(nodes)
    for index in range(len(order) - 1):
        if type(order[index].layer) is ReLU and isinstance(order[index + 1].layer, MaxPool2d):
            order[index : index + 2] = order[index + 1], order[index]
    return order


@dataclass(frozen=True)
class Site:
    """See `layers.base.Site`."""

    tracer: Tracer
    node: Node
    activation: Elementwise | None = None
    norm: PerChannel | None = None

    @property
    def plan(self) -> Plan:
        return self.tracer.plan

    @property
    def training(self) -> bool:
        return self.tracer.training

    @property
    def frozen(self) -> bool:
        return self.node.name in self.tracer.model.frozen

    def weight(self, name: str) -> Reference:
        return self.tracer.weight(f"{self.node.name}.{name}")

    def gradient(self, name: str) -> Reference | None:
        name = f"{self.node.name}.{name}"
        return self.tracer.gradient(name) if name in self.tracer.trainable else None

    def update_later(self, name: str, values: Reference) -> None:
        self.tracer.statistics.append((f"{self.node.name}.{name}", values))

    def random_stream(self) -> tuple[Reference, int]:
        # A copy, so that backward sees the state that forward saw.
        self.tracer.random_layers += 1
        state = self.plan.buffer(2, np.int64)
        self.plan.before(1).call(copying.copy, self.tracer.random_state(), state, 2)
        return state, self.tracer.random_layers

    def branch(self, name: str, x: Tensor) -> tuple[Tensor, Backward]:
        def backward(delta: Tensor, gate: Epilogue | None) -> Tensor:
            dx = inner_backward(delta, gate)
            self.plan.label = Label(self.node.title, "backward")
            return dx

        y, inner_backward = self.tracer.chain(self.node.branches[name], x)
        self.plan.label = Label(self.node.title, "forward")
        return y, backward
