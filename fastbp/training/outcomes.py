"""Outputs beside their targets and weights, in the form that a metric expects."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.rows import Stretch
from fastbp.data.structure import Structure
from fastbp.graph.values import Shape
from fastbp.training.base_loss import BaseLoss, Targets
from fastbp.training.measures import Scored


def spread(weights: np.ndarray, shape: Shape) -> np.ndarray:
    """Repeats weights along the last axes of this shape."""
    return np.broadcast_to(weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim)), shape)


class Outcomes(NamedTuple):
    """Of one loss."""

    outputs: Sequence[np.ndarray]
    targets: Sequence[np.ndarray]
    weights: np.ndarray | None  # one for each sample, or for each pixel

    @staticmethod
    def of(loss: BaseLoss, given: Targets, stretch: Stretch, outputs: Sequence[np.ndarray]) -> Outcomes:
        """For the outputs of these rows. It copies, since a loader may reuse its arrays."""
        targets = [rows.take(stretch.rows).copy() for rows in given.arrays]
        shape = outputs[0].shape
        if targets and given.arrays[0].ignored is not None:  # their weights are 0, but a metric may want valid labels
            targets[0][targets[0] == given.arrays[0].ignored] = 0
        if len(outputs) == len(targets) == 1:
            # A last axis of 1, too many or too few, would make a metric compare every row with every other.
            options = [shape, shape[:-1]] if loss.takes_logits else [shape]
            fitting = [option for option in options if option and given.arrays[0].has_samples_of(option[1:])]
            targets = [targets[0].reshape(fitting[0])] if fitting else targets
        if given.weights is None:
            return Outcomes(outputs, targets, None)
        weight_shape = shape[:-1] if given.form.weight_count > 1 else shape[0]
        return Outcomes(outputs, targets, given.weights.take(stretch.rows).astype(np.float64).reshape(weight_shape))

    @staticmethod
    def joined(pieces: Sequence[Outcomes]) -> Outcomes:
        if len({tuple(output.shape[1:] for output in piece.outputs) for piece in pieces}) > 1:
            raise ValueError(
                "auc and metrics of your own see all outputs at once, so their sizes must not change between batches"
            )
        outputs = [*map(np.concatenate, zip(*(piece.outputs for piece in pieces), strict=True))]
        targets = [*map(np.concatenate, zip(*(piece.targets for piece in pieces), strict=True))]
        # The batches of an iterable may each have weights of another kind, or none.
        if not (axes := max((piece.weights.ndim for piece in pieces if piece.weights is not None), default=0)):
            return Outcomes(outputs, targets, None)
        weights = [spread(np.ones(1) if p.weights is None else p.weights, p.outputs[0].shape[:axes]) for p in pieces]
        return Outcomes(outputs, targets, np.concatenate(weights))

    def scored(self, loss: BaseLoss) -> Scored:
        """For a metric that has a name."""
        if len(self.targets) != 1:
            raise ValueError("a metric that goes by name needs one array of targets")
        outputs, targets = (
            array[:, None] if self.outputs[0].ndim == 1 else array for array in (*self.outputs, *self.targets)
        )
        places, columns = outputs.shape[:-1], outputs.shape[-1]
        if targets.size not in (outputs.size, outputs.size // columns):
            raise ValueError(f"expected targets that fit outputs of {outputs.shape}, got {targets.shape}")
        targets = targets.reshape(outputs.shape if targets.size == outputs.size else places)
        weights = spread(np.ones(1) if self.weights is None else self.weights, places)
        counts = weights > 0
        return Scored(outputs[counts], targets[counts], weights[counts], loss.has_separate_classes(columns))

    def hits(self, loss: BaseLoss) -> np.ndarray:
        """For accuracy: which predictions are right."""
        if len(self.targets) != 1:
            raise ValueError("accuracy needs one array of targets")
        (output,), (y,) = self.outputs, self.targets
        if loss.takes_logits and loss.has_separate_classes(output.shape[-1] if output.ndim > 1 else 1):
            return (output > 0) == (y.reshape(output.shape) > 0.5)
        predicted = output.argmax(axis=-1)
        return predicted == (y.reshape(predicted.shape) if y.size == predicted.size else y.argmax(axis=-1))

    def measured_by(
        self, metric: Callable[..., Any], output_structure: Structure, target_structure: Structure
    ) -> float:
        """The names of its parameters say where it wants the targets, and whether it takes weights."""
        weights = self.weights
        if weights is not None and not weights.any():
            return math.nan
        parameters = _parameters(metric)
        options: dict[str, Any] = {}
        counted: Any = ...
        if (weight_parameter := parameters.get("sample_weight")) is not None:
            if weights is not None or weight_parameter.default is weight_parameter.empty:
                options["sample_weight"] = weights
        elif weights is not None and not weights.all():
            counted = weights > 0
        outputs = output_structure.join([output[counted] for output in self.outputs])
        targets = target_structure.join([target[counted] for target in self.targets]) if self.targets else None
        if "y_true" not in parameters:
            return float(metric(outputs, targets, **options))
        if parameters["y_true"].kind is inspect.Parameter.KEYWORD_ONLY:
            return float(metric(outputs, y_true=targets, **options))
        arguments = (targets, outputs) if next(iter(parameters)) == "y_true" else (outputs, targets)
        return float(metric(*arguments, **options))


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # some compiled functions do not tell
        return {}
