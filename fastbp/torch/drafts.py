"""Reads some calls of a TorchDynamo graph, on tensors that hold no data, as one graph of fastbp's."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Node

from fastbp.graph.ops.elementwise import Broadcast
from fastbp.graph.ops.shapes import Slice, Transpose, View
from fastbp.graph.symbolic import Builder, Symbolic
from fastbp.graph.values import Graph, Kind, Value
from fastbp.layers.base import Layer, Weight
from fastbp.runtime.loops import Label
from fastbp.torch.held import MIXES_SAMPLES, Held, Unsupported, require
from fastbp.torch.memory import Blank, order_of
from fastbp.torch.nodes import call, stand_in, title_of
from fastbp.torch.reading import KINDS, Reader
from fastbp.torch.rules.draws import Mask
from fastbp.torch.rules.table import Weights

ONLY_MOVE = View, Transpose, Slice, Broadcast
FLOATS: dict[torch.dtype, np.dtype] = {torch.float32: np.dtype(np.float32), torch.float64: np.dtype(np.float64)}


def autocast_type() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


class Roles(NamedTuple):
    """The first axis of `leader` is the batch. So is that of every other input of that size, but for the `weights`."""

    leader: Node | None
    weights: Collection[Node]


class Reading(NamedTuple):
    """The graph's inputs and weights are among `values`, which has one for each tensor that the calls take."""

    graph: Graph
    values: list[Value]
    inputs: list[Blank]  # how they must lie in memory
    outputs: list[Blank]
    eager_outputs: list[Blank]  # under autocast, these have other types
    batch: int
    dtype: np.dtype
    masks: list[Mask]
    written: list[int]  # the inputs that are running statistics


class Blamed(Unsupported):
    """All would be well without this call."""

    def __init__(self, node: Node, reason: Exception) -> None:
        super().__init__(str(reason))
        self.node = node


class _Input(NamedTuple):
    fake: torch.Tensor
    value: Value
    needed: Blank  # how it must lie in memory


class _Output(NamedTuple):
    value: Value
    made: Blank
    eager: Blank


class _GivenWeights(NamedTuple):
    """See `layers.base.Scope`."""

    weights: Weights

    def weight(self, key: str, _: Weight) -> Symbolic:
        held, order = self.weights[key]
        return held.whole().arranged(order)


class Draft(Reader):
    """`given` has the arguments of a call of these nodes, or examples of them."""

    def __init__(self, roles: Roles, given: Mapping[Node, Any]) -> None:
        self._fakes = FakeTensorMode()
        with self._fakes:
            super().__init__(stand_in(given[roles.leader].shape[0]) if roles.leader else 0)
        self._roles, self._given = roles, given
        self._builder = Builder()
        self._results: dict[Node, Any] = {}
        self._inputs: dict[Node, _Input] = {}
        self._written: set[Node | None] = set()
        self._dtype: torch.dtype | None = None
        self._autocast = autocast_type()

    @contextmanager
    def _pretending(self) -> Iterator[None]:
        with self._fakes, self._builder, torch.inference_mode(False):
            yield

    def _type_for(self, tensor: torch.Tensor) -> torch.dtype:
        """Where autocast would round a tensor, fastbp keeps it in float32."""
        return torch.float32 if tensor.dtype == self._autocast else tensor.dtype

    def check(self, tensor: torch.Tensor) -> None:
        super().check(tensor)
        if (dtype := self._type_for(tensor)) not in KINDS:
            require(dtype in FLOATS and self._dtype in (None, dtype), "it is not all float32 or all float64")
            self._dtype = dtype

    def will_write(self, *statistics: torch.Tensor) -> None:
        in_place = {id(each.fake): node for node, each in self._inputs.items() if each.needed == Blank.of(each.fake)}
        written = {in_place.get(id(tensor)) for tensor in statistics} - {None}
        require(len(written) == len(statistics), "its statistics are strided, or not its own")
        self._written |= written

    def apply(self, layer: Layer, x: Symbolic, weights: Weights) -> Symbolic:
        return layer.apply(x, _GivenWeights(weights))  # type: ignore[arg-type]

    def _enter(self, node: Node) -> Any:
        """The stand-in for an input."""
        fake = stand_in(self._given[node])
        if not isinstance(fake, torch.Tensor):
            return fake
        self.check(fake)
        is_batch = node not in self._roles.weights and fake.shape[:1] == (self.batch,)
        order = order_of(fake)
        axes = tuple(dim for dim in order if dim or not is_batch)
        order = (0, *axes) if is_batch else order
        value = Value(tuple(fake.shape[dim] for dim in axes), KINDS.get(fake.dtype, Kind.REAL), is_batch)
        held = Held.of(self._builder.wrap(value), tuple(fake.shape), order)
        self.bind(fake, held)
        self._inputs[node] = _Input(fake, value, Blank.like(fake, order, self._type_for(fake)))
        return torch._to_functional_tensor(fake)

    def take(self, node: Node) -> bool:
        """Returns whether there is anything to compute in it. After Unsupported, the draft is of no more use."""
        known = len(self._builder.nodes)
        self._builder.label = Label(title_of(node), "forward")
        try:
            with self._pretending():
                for source in node.all_input_nodes:
                    if source not in self._results:
                        self._results[source] = self._enter(source)
                with self.reading():
                    self._results[node] = call(node, self._results.__getitem__)
        except Unsupported:
            raise
        except Exception as error:  # eager mode will raise it, unless it only needed real data
            raise Unsupported("it cannot be traced without data") from error
        added = [new for new in self._builder.nodes[known:] if not isinstance(new.op, ONLY_MOVE)]
        return any(x.is_batch for new in added for x in new.inputs)

    def _output(self, node: Node) -> _Output:
        tensor = self._results[node]
        require(isinstance(tensor, torch.Tensor), "its results are used as one list")
        with self.reading():
            held = self.final(tensor).whole()
        require(held.tensor.value.kind is KINDS.get(tensor.dtype, Kind.REAL), "it computes with whole numbers")
        order = order_of(tensor)
        require(
            held.batch_dim is None or held.batch_dim == next(d for d in order if tensor.shape[d] > 1), MIXES_SAMPLES
        )
        blank = Blank.like(tensor, order, self._type_for(tensor))
        require(blank.strides == tensor.stride(), "its output has unusual strides")
        is_ready = held.long(order) == held.long(held.order)
        y = held.tensor if is_ready else held.arranged(held.long(order))
        return _Output(y.value, blank, Blank.of(tensor))

    def finish(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> Reading:
        """`inputs` are the tensors among those that it was given."""
        results = []
        for node in outputs:
            try:
                with self._pretending():
                    results.append(self._output(node))
            except Unsupported as reason:
                raise Blamed(node, reason) from None
        values = [self._inputs[node].value for node in inputs]
        weights = {str(number): value for number, value in enumerate(values) if not value.is_batch}
        batches = [value for value in values if value.is_batch]
        return Reading(
            Graph(batches, weights, self._builder.nodes, [result.value for result in results]),
            values,
            inputs=[self._inputs[node].needed for node in inputs],
            outputs=[result.made for result in results],
            eager_outputs=[result.eager for result in results],
            batch=self.batch,
            dtype=FLOATS[self._dtype or torch.float32],
            masks=self.masks,
            written=[number for number, node in enumerate(inputs) if node in self._written],
        )
