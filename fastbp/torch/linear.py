"""A dense layer that works on PyTorch's own weight, for copying it would cost as much as a small batch's products."""

from fastbp.geometry import Convolution
from fastbp.layers.base import Shape, Site, Traced
from fastbp.layers.linear import Dense, transposed
from fastbp.runtime.symbols import Tensor


class TransposedDense(Dense):
    """z = a·Wᵀ + b, with W of (units, in)."""

    absorbs_norm = False

    def weight_shape(self, shape: Shape) -> Shape:
        return self.units, shape[-1]

    def forward(self, site: Site, x: Tensor) -> Traced:
        conv = Convolution.dense(self.output_shape(x.shape), x.channels)
        return transposed(site, x, conv, site.weight("weight"), site.gradient("weight"), self.bias)
