"""A dense layer that works on PyTorch's own weight, for copying it would cost as much as a small batch's products."""

from dataclasses import dataclass

from fastbp.geometry import Convolution
from fastbp.layers.base import Parameter, Shape, Site, Traced
from fastbp.layers.linear import Dense, transposed
from fastbp.runtime.symbols import Tensor


@dataclass(frozen=True)
class BorrowingDense(Dense):
    """z = a·Wᵀ + b. W of (out, in) lies at the run's input `key`, and its gradient at `key + " gradient"`."""

    key: str = ""

    absorbs_norm = False

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        """The model holds one number in the weight's place, by which the layer can be frozen."""
        return super().parameters(shape) | {"weight": Parameter((1,), lambda _: 0, stands_for=shape[-1] * self.units)}

    def forward(self, site: Site, x: Tensor) -> Traced:
        w, dw = site.plan.external(self.key), site.gradient("weight") and site.plan.external(f"{self.key} gradient")
        return transposed(site, x, Convolution.dense(self.output_shape(x.shape), x.channels), w, dw, self.bias)
