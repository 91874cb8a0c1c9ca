"""A layer that a user writes in NumPy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fastbp.data.numeric import as_numbers
from fastbp.graph.ops.outside import CallPython
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.graph.values import Shape, Value
from fastbp.layers.base import OwnLayer, Scope, Weight

TRIAL_SIZES = 48, 96  # that stand for a size which may change, while the output's shape is found


@dataclass(frozen=True, init=False, eq=False)
class NumpyLayer(OwnLayer):
    """Your own layer, as two functions on whole batches.

    `forward(x, **parameters)` returns the output. `backward(grad_output, x, **parameters)` returns the input's
    gradient or, with parameters, that and a dict of theirs. `parameters(input_shape, rng)` gives their first values.
    """

    name: str = field()
    _forward: Callable[..., Any] = field(repr=False)
    _backward: Callable[..., Any] = field(repr=False)
    _parameters: Callable[[Shape, np.random.Generator], Mapping[str, Any]] | None = field(repr=False)

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        parameters: Callable[[Shape, np.random.Generator], Mapping[str, Any]] | None = None,
    ) -> None:
        self._settle(name=name, _forward=forward, _backward=backward, _parameters=parameters)

    def _initial(self, shape: Shape, rng: np.random.Generator) -> dict[str, np.ndarray]:
        given = self._parameters(shape, rng) if self._parameters else {}
        return {name: np.asarray(value) for name, value in given.items()}

    def _output_shape(self, shape: Shape) -> Shape:
        rng = np.random.default_rng(0)
        result = np.shape(self._forward(rng.uniform(0.5, 1, (2, *shape)), **self._initial(shape, rng)))
        if len(result) < 2 or result[0] != 2:
            raise ValueError(f"expected forward to turn a batch {2, *shape} into a batch (2, …), got {result}")
        return result[1:]

    def _store(self, target: np.ndarray, value: Any, what: str) -> None:
        if np.shape(value) != target.shape:
            raise ValueError(f"layer {self.name!r}: expected {what} of shape {target.shape}, got {np.shape(value)}")
        target[...] = as_numbers(value, what)

    def apply(self, x: Symbolic, scope: Scope) -> Symbolic:
        trials = list(dict.fromkeys(tuple(size or trial for size in x.value.shape) for trial in TRIAL_SIZES))
        outputs = zip(*map(self._output_shape, trials), strict=True)
        output = Value(tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in outputs))

        def initial(key: str, rng: np.random.Generator) -> np.ndarray:
            return self._initial(trials[0], rng)[key]

        examples = self._initial(trials[0], np.random.default_rng(0))
        weights = [scope.weight(key, Weight(value.shape, partial(initial, key))) for key, value in examples.items()]
        forward, backward = partial(self._run_forward, [*examples]), partial(self._run_backward, [*examples])
        return emit(CallPython(self.name, forward, [output], backward), x, *weights)

    # The functions get copies, which they may change or keep.

    def _run_forward(self, keys: list[str], _: object, step: int, x: np.ndarray, *arrays: np.ndarray) -> None:
        *weights, y = arrays
        copies = {key: weight.copy() for key, weight in zip(keys, weights, strict=True)}
        self._store(y, self._forward(x.copy(), **copies), "an output")

    def _run_backward(self, keys: list[str], _: object, step: int, delta: np.ndarray, *arrays: np.ndarray) -> None:
        (x, *weights), (dx, *gradients) = arrays[: len(keys) + 1], arrays[len(keys) + 1 :]
        copies = {key: weight.copy() for key, weight in zip(keys, weights, strict=True)}
        result = self._backward(delta.copy(), x.copy(), **copies)
        if keys and not (isinstance(result, tuple) and len(result) == 2 and set(keys) == set(result[1])):
            raise ValueError(f"layer {self.name!r}: expected backward to return (grad_input, a dict of {keys})")
        self._store(dx, result[0] if keys else result, "an input gradient")
        for key, gradient in zip(keys, gradients, strict=True):
            self._store(gradient, result[1][key], f"a gradient for {key!r}")
