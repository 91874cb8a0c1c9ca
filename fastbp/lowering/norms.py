"""Batch norm and layer norm, forward and backward."""

from collections.abc import Sequence

import numpy as np

from fastbp.graph.ops.norms import NormaliseBatch
from fastbp.kernels import batch_norm, layer_norm
from fastbp.kernels.batch_norm import Channels, PartSums, PerChannel
from fastbp.lowering.epilogues import scale_and_shift
from fastbp.lowering.shares import Shares, add_up
from fastbp.lowering.thresholds import LINE
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Reference, Tensor, null

NO_BATCH = PartSums(null(np.float64), 0, 0)


def _moments(plan: Plan, x: Tensor) -> PartSums:
    shares = Shares(plan, 2 * x.channels + 1, np.float64)
    block = plan.pixels(x, least=batch_norm.BLOCK_ROWS)
    block.call(batch_norm.moments, block.of(x), shares.own, block.count, x.channels, block.resumed)
    return PartSums(shares.data, shares.stride, block.parts)


def _gradient_sums(plan: Plan, delta: Tensor, x: Tensor, centre: Reference | np.ndarray) -> PartSums:
    """Each part's Σ δ for every channel, and then its Σ δ·(x − centre)."""
    shares = Shares(plan, 2 * x.channels, np.float64)
    block = plan.pixels(x, least=batch_norm.BLOCK_ROWS)
    pointers = block.of(delta), block.of(x), centre, shares.own
    block.call(batch_norm.gradient_sums, *pointers, block.count, x.channels, block.resumed)
    return PartSums(shares.data, shares.stride, block.parts)


def _over_channels(plan: Plan, channels: int) -> tuple[Block, Channels]:
    block = plan.split(channels, LINE)
    return block, Channels(block.first, block.count, channels)


def batch_statistics(
    plan: Plan, op: NormaliseBatch, x: Tensor, weights: Sequence[Tensor], kept: Sequence[Tensor]
) -> PerChannel:
    """Fills in `kept`, the op's by-products."""
    centre, scale, shift, rescale, *running = (tensor.data for tensor in kept)
    sums = _moments(plan, x) if op.uses_batch else NO_BATCH
    norm = batch_norm.Norm(op.eps, op.momentum, *(weight.data for weight in weights))
    affine = PerChannel(centre, scale, shift)
    fault = plan.fault(f"the batch statistics of layer {plan.label.layer} are not finite")
    block, own = _over_channels(plan, x.channels)
    block.call(batch_norm.settle, norm, sums, own, affine, rescale, batch_norm.Running(*running), fault)
    return affine


def normalise_batch_gradient(
    plan: Plan, uses_batch: bool, delta: Tensor, x: Tensor, kept: Sequence[Tensor], results: Sequence[Tensor | None]
) -> None:
    """Fills in those of ∂x, ∂γ and ∂β that are not None."""
    centre, scale, rescale = (tensor.data for tensor in kept)
    dx, *learned = results
    pull = PerChannel(centre, plan.buffer(x.channels), plan.buffer(x.channels))
    if uses_batch or any(learned):
        sums = _gradient_sums(plan, delta, x, centre)
        rows = plan.batch * x.pixels if uses_batch else 0
        gradients = (gradient.data if gradient else null(plan.dtype) for gradient in learned)
        block, own = _over_channels(plan, x.channels)
        block.call(batch_norm.settle_gradients, sums, own, rescale, rows, pull, *gradients)
    if dx and uses_batch:
        block = plan.pixels(x)
        inputs = block.of(delta), block.of(x), scale, pull
        block.call(batch_norm.input_gradient, *inputs, block.of(dx), block.count, x.channels)
    elif dx:  # a pull of 0 would not do: times an infinite x or δ, it is NaN
        zeros = np.zeros(x.channels, plan.dtype)
        scale_and_shift(plan, delta, PerChannel(zeros, scale, zeros), out=dx)


def normalise_rows(plan: Plan, eps: float, x: Tensor, gamma: Tensor, beta: Tensor, kept: Sequence[Tensor]) -> Tensor:
    """Fills in `kept`, which is x̂ and the rows' factors, or empty."""
    y = plan.tensor(x.shape)
    block = plan.pixels(x)
    standardised = layer_norm.Standardised(*map(block.of, kept)) if kept else None
    pointers = block.of(x), gamma.data, beta.data, block.of(y), standardised
    block.call(layer_norm.layer_norm, *pointers, eps, block.count, x.channels)
    return y


def normalise_rows_gradient(
    plan: Plan, delta: Tensor, unit: Tensor, rescales: Tensor, gamma: Tensor, results: Sequence[Tensor | None]
) -> None:
    """Fills in those of ∂x, ∂γ and ∂β that are not None."""
    dx, dgamma, dbeta = results
    channels = delta.channels
    if dx:
        block = plan.pixels(delta)
        pointers = block.of(delta), layer_norm.Standardised(block.of(unit), block.of(rescales)), gamma.data
        block.call(layer_norm.layer_norm_backward, *pointers, block.of(dx), block.count, channels)
    if dgamma or dbeta:
        sums = _gradient_sums(plan, delta, unit, np.zeros(channels, plan.dtype))
        for start, gradient in ((0, dbeta), (channels, dgamma)):
            if gradient:
                add_up(plan, sums.data + start, sums.stride, sums.parts, gradient.data, channels)
