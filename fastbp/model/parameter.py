"""What a network's function may use beside layers and NumPy."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastbp.data.numeric import as_numbers
from fastbp.graph.ops.elementwise import StopGradient
from fastbp.graph.ops.randomness import NoiseLike
from fastbp.graph.symbolic import Symbolic, emit, real
from fastbp.graph.values import Value
from fastbp.support.checks import array_name


class Parameter(Symbolic):
    """A learned array for the expressions in a network's function. It starts as a copy of `initial`.

    Its array is called `name` or, without one, "parameters.0", "parameters.1", … in the order of first use.
    """

    def __init__(self, initial: ArrayLike, name: str | None = None) -> None:
        self.initial = np.array(as_numbers(initial, "a Parameter's initial value"), np.float64)
        if not (self.initial.size and np.isfinite(self.initial).all()):
            raise ValueError("a Parameter's initial value must hold at least one number, and only finite ones")
        self.name = None if name is None else array_name(name)
        super().__init__(Value(self.initial.shape, is_batch=False), None)

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape}, name={self.name!r})"


def stop_gradient(t: Any) -> Symbolic:
    """The tensor t, through which no gradient flows back."""
    return emit(StopGradient(), real(t))


def noise_like(t: Any) -> Symbolic:
    """Standard normal noise in the shape of the tensor t: new in each training pass, and zero in inference."""
    return emit(NoiseLike(), t)
