"""A layer that a user writes in NumPy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fastbp.layers.base import Layer, Parameter, Shape, Site, Traced
from fastbp.passes.elementwise import Epilogue, staged
from fastbp.runtime.symbols import Tensor


@dataclass(frozen=True, init=False, eq=False)
class NumpyLayer(Layer):
    """Your own layer, as two functions on whole batches.

    `forward(x, **parameters)` returns the output. `backward(grad_output, x, **parameters)` returns the input's
    gradient or, with parameters, that and a dict of theirs. `parameters(input_shape, rng)` gives their first values.
    """

    name: str
    _forward: Callable[..., Any] = field(repr=False)
    _backward: Callable[..., Any] = field(repr=False)
    _parameters: Callable[[Shape, np.random.Generator], Mapping[str, Any]] | None = field(repr=False)

    saved_by_name = True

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

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        def initial(name: str, rng: np.random.Generator) -> np.ndarray:
            return self._initial(shape, rng)[name]

        examples = self._initial(shape, np.random.default_rng(0))
        return {name: Parameter(value.shape, partial(initial, name)) for name, value in examples.items()}

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        rng = np.random.default_rng(0)
        result = np.shape(self._forward(rng.uniform(0.5, 1, (2, *shape)), **self._initial(shape, rng)))
        if len(result) < 2 or result[0] != 2:
            raise ValueError(f"expected forward to turn a batch {2, *shape} into a batch (2, …), got {result}")
        return result[1:]

    def _store(self, target: np.ndarray, value: Any, what: str) -> None:
        if np.shape(value) != target.shape:
            raise ValueError(f"layer {self.name!r}: expected {what} of shape {target.shape}, got {np.shape(value)}")
        target[...] = value

    def forward(self, site: Site, x: Tensor) -> Traced:
        plan, x, y = site.plan, staged(site.plan, x), site.plan.tensor(self.output_shape(x.shape))
        weights = {name: site.weight(name).array(p.shape) for name, p in self.parameters(x.shape).items()}

        # The functions get copies, which they may change or keep.
        def copies() -> dict[str, np.ndarray]:
            return {name: value.copy() for name, value in weights.items()}

        def run_forward(_: object, step: int, x: np.ndarray, y: np.ndarray) -> None:
            self._store(y, self._forward(x.copy(), **copies()), "an output")

        def run_backward(_: object, step: int, delta: np.ndarray, x: np.ndarray, dx: np.ndarray) -> None:
            result = self._backward(delta.copy(), x.copy(), **copies())
            if weights and not (isinstance(result, tuple) and len(result) == 2 and set(weights) == set(result[1])):
                raise ValueError(
                    f"layer {self.name!r}: expected backward to return (grad_input, a dict of {list(weights)})"
                )
            self._store(dx, result[0] if weights else result, "an input gradient")
            for name, value in weights.items():
                if gradient := site.gradient(name):
                    self._store(gradient.array(value.shape), result[1][name], f"a gradient for {name!r}")

        def backward(delta: Tensor, gate: Epilogue | None) -> Tensor:
            dx = plan.tensor(x.shape)
            plan.python(run_backward, staged(plan, delta), x, dx)
            return dx

        plan.python(run_forward, x, y)
        return Traced(y, backward)
