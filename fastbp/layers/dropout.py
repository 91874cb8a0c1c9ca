"""Dropout."""

from dataclasses import dataclass

from fastbp.checks import real_number
from fastbp.kernels import dropout
from fastbp.layers.base import Layer, Site, Traced
from fastbp.runtime.symbols import Tensor


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each element with probability p and scales the others by 1 / (1 − p)."""

    p: float = 0.5

    def __post_init__(self) -> None:
        self._settle(p=real_number(self.p, "p", 0, 1))

    def forward(self, site: Site, x: Tensor) -> Traced:
        if not (site.training and self.p):
            return Traced(x, None)
        plan, stream = site.plan, site.random_stream()

        def mask(tensor: Tensor, _: object = None) -> Tensor:
            out, block = plan.tensor(x.shape), plan.elements(x)
            position = block.sample * x.size + block.first
            block.call(dropout.dropout, block.of(tensor), block.of(out), self.p, *stream, position, block.count)
            return out

        return Traced(mask(x), mask)
