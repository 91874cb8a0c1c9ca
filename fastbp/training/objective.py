"""What a trainer minimises: one loss on all outputs, or a weighted sum of losses on one output each."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastbp.data.structure import SINGLE, Structure
from fastbp.graph.ops.elementwise import Activate
from fastbp.graph.ops.norms import ToProbabilities
from fastbp.graph.ops.randomness import Drop
from fastbp.graph.ops.shapes import Transpose, View
from fastbp.graph.symbolic import Symbolic
from fastbp.graph.values import Graph, Value
from fastbp.lowering.job import Job
from fastbp.model.model import Model
from fastbp.runtime.loops import Label
from fastbp.support.checks import real_number
from fastbp.training.augmentation import refuse_moved_pixels
from fastbp.training.base_loss import BaseLoss, Layout, Seeds, Slot, TargetForm, Targets
from fastbp.training.python_loss import PythonLoss


class Head(NamedTuple):
    key: str | int | None  # of its output; None if its loss takes all
    loss: BaseLoss
    weight: float
    outputs: tuple[int, ...]  # their numbers

    @property
    def prefix(self) -> str:
        """Of its entries in a history."""
        return "" if self.key is None else f"{self.key}_"

    def own(self, members: Sequence[Any]) -> list[Any]:
        return [members[number] for number in self.outputs]


class Objective:
    def __init__(self, model: Model, loss: Any, loss_weights: Any = None) -> None:
        self._model = model
        self._loss = loss
        self.weigh(loss_weights)
        self._check_heads()

    def weigh(self, loss_weights: Any) -> None:
        structure, loss = self._model.output_structure, self._loss
        if isinstance(loss, Mapping | tuple | list) and structure.keys:
            self.heads = _heads(structure, loss, loss_weights)
        elif loss_weights is not None:
            raise ValueError("loss_weights needs a network with a dict or tuple of outputs, and a loss for each")
        else:
            self.heads = [Head(None, _as_loss(loss), 1.0, tuple(range(structure.size)))]
        self.weights = tuple(head.weight for head in self.heads)

    def _check_heads(self) -> None:
        graph, keys = self._model.graph, self._model.output_structure.keys
        if not self.heads:
            raise ValueError(f"loss must have a loss for at least one of the outputs {list(keys or ())}")
        for head in self.heads:
            name = type(head.loss).__name__
            if head.key is None and keys and not head.loss.takes_several:
                raise ValueError(
                    f"{name} takes one output: give loss as a dict or tuple, with one for each of {list(keys)}"
                )
            if head.loss.takes_logits and (last := _final_squashing(graph, graph.outputs[head.outputs[0]])):
                raise ValueError(f"{name} takes logits: remove the network's final {last}")

    def layout(self, head: Head, model: Model) -> Layout:
        """Of a head's outputs, in a model for certain sizes."""
        if head.key is None:
            return Layout(model.output_structure, model.output_shapes, self._model.output_shapes)
        return Layout(SINGLE, (*head.own(model.output_shapes),), (*head.own(self._model.output_shapes),))

    @property
    def needs_targets(self) -> bool:
        return any(head.loss.needs_targets for head in self.heads)

    def targets(self, model: Model, y: Any, sample_weight: Any, count: int) -> list[Targets]:
        """For each head. One array of weights serves all."""
        if self.heads[0].key is None:
            return [self.heads[0].loss.targets(y, "y", sample_weight, count, self.layout(self.heads[0], model))]
        structure = model.output_structure
        names = structure.names("y")
        arrays = structure.split_if_given(y, "y")
        has_several = isinstance(sample_weight, Mapping) or (isinstance(sample_weight, tuple) and not structure.is_dict)
        weights = (
            structure.split(sample_weight, "sample_weight", False) if has_several else [sample_weight] * structure.size
        )
        found = []
        for head in self.heads:
            (number,) = head.outputs
            found.append(
                head.loss.targets(arrays[number], names[number], weights[number], count, self.layout(head, model))
            )
        return found

    def add_to(
        self, job: Job, model: Model, outputs: Sequence[Symbolic], forms: Sequence[TargetForm], is_training: bool
    ) -> Seeds:
        seeds = []
        for number, (head, form) in enumerate(zip(self.heads, forms, strict=True)):
            job.label = Label(f"{head.prefix}loss", "forward")
            slot = Slot(number, len(self.heads), self.layout(head, model), form)
            own = head.loss.add_to(job, head.own(outputs), slot, is_training)
            seeds += [(y, delta if head.weight == 1 else delta * head.weight) for y, delta in own if head.weight]
        return seeds

    def refuse_moved_pixels(self, model: Model, forms: Sequence[TargetForm]) -> None:
        for head, form in zip(self.heads, forms, strict=True):
            if form.names:
                refuse_moved_pixels(model.graph, head.own(model.graph.outputs))

    def total(self, means: Sequence[float]) -> float:
        return sum(head.weight * mean for head, mean in zip(self.heads, means, strict=True))


def _heads(outputs: Structure, loss: Any, loss_weights: Any) -> list[Head]:
    """One for each output that has a loss."""
    keys: Sequence[Any] = outputs.keys or ()
    losses = outputs.split(loss, "loss", needs_all=False)
    weights = outputs.split_if_given(loss_weights, "loss_weights")
    heads = []
    for number, (key, own, weight) in enumerate(zip(keys, losses, weights, strict=True)):
        if own is not None:
            heads.append(Head(key, _as_loss(own), _weight(weight), (number,)))
        elif weight:
            raise ValueError(f"loss_weights has a weight for {key!r}, which has no loss")
    return heads


def _as_loss(loss: Any) -> BaseLoss:
    if not callable(loss) or isinstance(loss, type):
        raise ValueError(f"loss must be a loss such as CrossEntropy(), or a function, got {loss!r}")
    return loss if isinstance(loss, BaseLoss) else PythonLoss(loss)


def _weight(given: Any) -> float:
    return 1.0 if given is None else real_number(given, "a loss's weight")


def _final_squashing(graph: Graph, output: Value) -> str | None:
    """The name of the layer that has made probabilities of this output, if one has."""
    for op, inputs, outputs, _ in reversed(graph.nodes):
        if outputs[0] is output:
            if not isinstance(op, View | Transpose | Drop):
                is_sigmoid = isinstance(op, Activate) and op.name == "Sigmoid"
                return "Sigmoid" if is_sigmoid else "Softmax" if isinstance(op, ToProbabilities) else None
            output = inputs[0]
    return None
