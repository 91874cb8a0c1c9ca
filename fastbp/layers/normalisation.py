"""Layers that scale and shift their input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastbp.checks import flag, per_channel, real_number, real_numbers
from fastbp.kernels import batch_norm, layer_norm
from fastbp.kernels.batch_norm import PerChannel
from fastbp.layers.base import Layer, Parameter, Shape, Site, Traced
from fastbp.passes.elementwise import Epilogue, scale_and_shift
from fastbp.passes.reductions import Shares, add_up, padded
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Reference, Tensor, null, reference

NO_BATCH = batch_norm.Sums(null(np.float64), 0, 0)


def _gamma_and_beta(channels: int, affine: bool) -> dict[str, Parameter]:
    return {"weight": Parameter.filled((channels,), 1), "bias": Parameter.filled((channels,), 0)} if affine else {}


def _read_gamma_and_beta(site: Site, channels: int, affine: bool) -> tuple[Reference, Reference]:
    if affine:
        return site.weight("weight"), site.weight("bias")
    return reference(np.ones(channels, site.plan.dtype)), reference(np.zeros(channels, site.plan.dtype))


def _gradient_sums(plan: Plan, delta: Tensor, x: Tensor, centre: Reference | np.ndarray) -> batch_norm.Sums:
    """Each part's Σ δ for every channel, and then its Σ δ·(x − centre)."""
    shares, block = Shares(plan, 2 * x.channels, np.float64), plan.pixels(x, least=batch_norm.BLOCK_ROWS)
    pointers = block.of(delta), block.of(x), centre, shares.own
    block.call(batch_norm.gradient_sums, *pointers, block.count, x.channels, block.resumed)
    return batch_norm.Sums(shares.data, shares.stride, block.parts)


@dataclass(frozen=True)
class BatchNorm(Layer):
    """(…, C): each channel standardised over the batch and all other axes, then scaled and shifted.

    The running statistics stand in for the batch's in inference, while the layer is frozen, and for a single row.
    """

    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True

    applies_activation = True
    uses_batch: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._settle(eps=real_number(self.eps, "eps", 0), momentum=real_number(self.momentum, "momentum", 0, 1))
        flag(self.affine, "affine")

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        mean, variance = (Parameter.filled(shape[-1:], value, learned=False) for value in (0, 1))
        return {**_gamma_and_beta(shape[-1], self.affine), "running_mean": mean, "running_var": variance}

    def _settle_statistics(self, site: Site, channels: int, sums: batch_norm.Sums) -> tuple[PerChannel, Reference]:
        """The scale and shift, and 1 / √(variance + ε), from a batch's sums or, with no parts, the running ones."""
        plan, statistics = site.plan, (site.weight("running_mean"), site.weight("running_var"))
        norm = batch_norm.Norm(channels, self.eps, *_read_gamma_and_beta(site, channels, self.affine), *statistics)
        affine, rescale = PerChannel(*(plan.buffer(channels) for _ in range(3))), plan.buffer(channels, np.float64)
        running = plan.buffer(2 * channels)
        if sums.parts:
            site.update_later("running_mean", running)
            site.update_later("running_var", running + channels)
        fault = plan.fault(f"the batch statistics of layer {plan.label.layer} are not finite")
        settling = plan.split(1) if sums.parts else plan.before(1)
        settling.call(batch_norm.settle, norm, sums, self.momentum, affine, rescale, running, fault)
        return affine, rescale

    def running_affine(self, site: Site, channels: int) -> PerChannel:
        """What the layer does in inference."""
        return self._settle_statistics(site, channels, NO_BATCH)[0]

    def forward(self, site: Site, x: Tensor) -> Traced:
        plan, channels, rows, sums = site.plan, x.channels, site.plan.batch * x.pixels, NO_BATCH
        if from_batch := self.uses_batch and site.training and not site.frozen and rows > 1:
            moments, block = Shares(plan, 2 * channels + 1, np.float64), plan.pixels(x, least=batch_norm.BLOCK_ROWS)
            block.call(batch_norm.moments, block.of(x), moments.own, block.count, channels, block.resumed)
            sums = batch_norm.Sums(moments.data, moments.stride, block.parts)
        affine, rescale = self._settle_statistics(site, channels, sums)

        def backward(delta: Tensor, gate: Epilogue | None) -> Tensor:
            zeros = np.zeros(channels, plan.dtype)
            pull, dx = PerChannel(affine.centre, zeros, zeros), plan.tensor(x.shape)
            learned = [site.gradient(name) for name in ("weight", "bias")]
            if from_batch or any(learned):
                sums, per_row = _gradient_sums(plan, delta, x, affine.centre), from_batch / rows
                pull = PerChannel(affine.centre, plan.buffer(channels), plan.buffer(channels))
                gradients = (gradient or null(plan.dtype) for gradient in learned)
                plan.split(1).call(batch_norm.settle_gradients, sums, rescale, per_row, pull, *gradients, channels)
            if gate:
                block = plan.pixels(x)
                inputs = block.of(delta), block.of(x), affine.scale, pull
                block.call(batch_norm.input_gradient, *inputs, block.of(dx), block.count, channels)
            return dx

        return Traced(scale_and_shift(plan, x, affine, site.activation), backward)


@dataclass(frozen=True)
class LayerNorm(Layer):
    """(…, C): each row standardised along the last axis, then scaled and shifted."""

    eps: float = 1e-5
    elementwise_affine: bool = True

    def __post_init__(self) -> None:
        self._settle(eps=real_number(self.eps, "eps", 0))
        flag(self.elementwise_affine, "elementwise_affine")

    def parameters(self, shape: Shape) -> dict[str, Parameter]:
        return _gamma_and_beta(shape[-1], self.elementwise_affine)

    def forward(self, site: Site, x: Tensor) -> Traced:
        plan, (gamma, beta) = site.plan, _read_gamma_and_beta(site, x.channels, self.elementwise_affine)
        y, unit, rescales = plan.tensor(x.shape), plan.tensor(x.shape), plan.tensor((x.pixels,))

        def kept(block: Block) -> layer_norm.Standardised:
            return layer_norm.Standardised(block.of(unit), block.of(rescales))

        block = plan.pixels(x)
        pointers = block.of(x), gamma, beta, block.of(y), kept(block) if site.training else None
        block.call(layer_norm.layer_norm, *pointers, self.eps, block.count, x.channels)

        def backward(delta: Tensor, gate: Epilogue | None) -> Tensor:
            dx, block = plan.tensor(x.shape), plan.pixels(x)
            if gate:
                pointers = block.of(delta), kept(block), gamma, block.of(dx)
                block.call(layer_norm.layer_norm_backward, *pointers, block.count, x.channels)
            if any(gradients := [site.gradient("bias"), site.gradient("weight")]):
                sums = _gradient_sums(plan, delta, unit, np.zeros(x.channels, plan.dtype))
                for index, gradient in enumerate(gradients):
                    if gradient:
                        add_up(plan, sums.data + index * x.channels, sums.stride, sums.parts, gradient, x.channels)
            return dx

        return Traced(y, backward)


@dataclass(frozen=True)
class Rescale(Layer):
    """x·scale + offset, each one number or one for each channel, so that images can stay uint8."""

    scale: float | Sequence[float]
    offset: float | Sequence[float] = 0.0

    def __post_init__(self) -> None:
        self._settle(scale=real_numbers(self.scale, "scale"), offset=real_numbers(self.offset, "offset"))

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        per_channel(self.scale, "scale", shape[-1])
        per_channel(self.offset, "offset", shape[-1])
        return shape

    def forward(self, site: Site, x: Tensor) -> Traced:
        # Images have few channels, so a whole line of pixels counts as one row.
        plan, pixels = site.plan, x.shape[-2] if len(x.shape) > 1 and x.channels < padded(1) else 1
        lines = x.pixels // pixels, pixels * x.channels
        zeros, scale, offset = (np.resize(v, lines[1]).astype(plan.dtype) for v in (0, self.scale, self.offset))

        def backward(delta: Tensor, _: object) -> Tensor:
            return scale_and_shift(plan, delta.reshape(lines), PerChannel(zeros, scale, zeros))

        return Traced(scale_and_shift(plan, x.reshape(lines), PerChannel(zeros, scale, offset)), backward)
