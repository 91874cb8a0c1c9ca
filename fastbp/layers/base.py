"""What a layer is, and what it is given when it adds its calls to a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from fastbp.kernels.activations import Elementwise
from fastbp.kernels.batch_norm import PerChannel
from fastbp.parts import Part
from fastbp.passes.elementwise import Epilogue
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor

Shape: TypeAlias = tuple[int, ...]

# backward(δ, gate) adds the calls for the parameters' gradients, and returns the input's. The gate is the Hadamard
# step of the activation below, or None if nothing below needs a gradient.
Backward: TypeAlias = Callable[[Tensor, Epilogue | None], Tensor]


@dataclass(frozen=True)
class Parameter:
    shape: Shape
    initial: Callable[[np.random.Generator], np.ndarray | float]
    learned: bool = True  # or else a running statistic

    @staticmethod
    def uniform(shape: Shape, fan_in: int) -> Parameter:
        bound = fan_in**-0.5
        return Parameter(shape, partial(np.random.Generator.uniform, low=-bound, high=bound, size=shape))

    @staticmethod
    def filled(shape: Shape, value: np.ndarray | float, learned: bool = True) -> Parameter:
        return Parameter(shape, lambda _: value, learned)


class Site(Protocol):
    """One layer's place in one plan."""

    @property
    def plan(self) -> Plan: ...

    @property
    def training(self) -> bool: ...

    @property
    def frozen(self) -> bool: ...

    @property
    def activation(self) -> Elementwise | None:
        """The next layer's function, which a layer that `applies_activation` must apply to its output."""

    @property
    def norm(self) -> PerChannel | None:
        """The next layer's fixed scale and shift, which a layer that `absorbs_norm` must apply before that."""

    def weight(self, name: str) -> Reference: ...

    def gradient(self, name: str) -> Reference | None:
        """Where this parameter's gradient goes; None if it is frozen or absent."""

    def update_later(self, name: str, values: Reference) -> None:
        """Sets a running statistic, once the pass is known to be good."""

    def random_stream(self) -> tuple[Reference, int]:
        """The network's random state, and a number that is this layer's alone."""

    def branch(self, name: str, x: Tensor) -> tuple[Tensor, Backward]:
        """Adds the forward calls of one of the layer's `branches`."""


class Traced(NamedTuple):
    output: Tensor
    backward: Backward | None  # None if δ passes through unchanged


class Layer(Part):
    applies_activation: ClassVar[bool] = False
    absorbs_norm: ClassVar[bool] = False
    applies_gate: ClassVar[bool] = False  # otherwise its backward only checks the gate for None

    def branches(self) -> dict[str, Sequence[Layer]]:
        """Lists of layers that each take this layer's input."""
        return {}

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        """For one sample. Raises ValueError if the layer cannot take this shape."""
        return shape

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return {}

    def forward(self, site: Site, x: Tensor) -> Traced:
        raise NotImplementedError
