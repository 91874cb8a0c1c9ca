"""Group norm, forward and backward."""

from collections.abc import Sequence

import numpy as np

from fastbp.graph.ops.norms import NormaliseGroups
from fastbp.kernels import group_norm
from fastbp.kernels.activations import Elementwise
from fastbp.kernels.batch_norm import BLOCK_ROWS, PerChannel
from fastbp.kernels.group_norm import Groups, Pieces, Settled
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.sizing import shares_evenly
from fastbp.runtime.symbols import Reference, Tensor


def _piece_count(plan: Plan, pixels: int) -> int:
    """The fewest for each sample that share out evenly, or else the most that are worth a call."""
    most = 1 if plan.sizing.by_samples else min(pixels // BLOCK_ROWS, 4 * plan.parts)
    counts = [1, *(count for count in range(2, most + 1) if pixels % count == 0)]
    return next((count for count in counts if shares_evenly(plan.sizing.least * count, plan.parts)), counts[-1])


class _Loops:
    """Over the pieces of x, and over its samples."""

    def __init__(self, plan: Plan, x: Tensor, groups: int, gamma: Tensor) -> None:
        self._plan, self._x, self._gamma = plan, x, gamma
        self._group_size = x.channels // groups
        self._count = _piece_count(plan, x.pixels)
        self.sums = plan.tensor((self._count, 2 * x.channels + 1), np.float64)

    def over_pieces(self) -> tuple[Block, Pieces]:
        x, count = self._x, self._count
        block = self._plan.rows(count, x.size // count)
        return block, Pieces(block.first, block.count, count, x.pixels // count, x.channels)

    def over_samples(self) -> tuple[Block, Groups]:
        x, count = self._x, self._count
        block = self._plan.rows(1, x.size)
        return block, Groups(block.count, count, x.pixels // count, x.channels, self._group_size, self._gamma.data)


def _at(block: Block, *tensors: Tensor) -> list[Reference]:
    return [tensor.at(block.sample) for tensor in tensors]


def forward(
    plan: Plan, op: NormaliseGroups, inputs: Sequence[Tensor], f: Elementwise | None, results: Sequence[Tensor]
) -> None:
    x, gamma, beta = inputs
    y, centre, rescale = results
    loops = _Loops(plan, x, op.groups, gamma)
    affine = centre, plan.tensor((x.channels,)), plan.tensor((x.channels,))
    block, pieces = loops.over_pieces()
    block.call(group_norm.piece_moments, *_at(block, x, loops.sums), pieces)
    block, groups = loops.over_samples()
    settled = PerChannel(*map(block.of, affine)), block.of(rescale)
    block.call(group_norm.settle_groups, block.of(loops.sums), groups, beta.data, op.eps, *settled)
    block, pieces = loops.over_pieces()
    block.call(group_norm.group_norm, *_at(block, x), PerChannel(*_at(block, *affine)), f, *_at(block, y), pieces)


def backward(plan: Plan, count: int, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """For so many groups."""
    delta, x, gamma, centre, rescale = inputs
    dx, dgamma, dbeta = results
    loops = _Loops(plan, x, count, gamma)
    scale, *pull = (plan.tensor((x.channels,)) for _ in range(3))
    block, pieces = loops.over_pieces()
    block.call(group_norm.piece_gradient_sums, *_at(block, delta, x, centre, loops.sums), pieces)
    block, groups = loops.over_samples()
    settled = Settled(*map(block.of, (dgamma, dbeta, scale, *pull)))
    block.call(group_norm.settle_group_gradients, block.of(loops.sums), groups, block.of(rescale), settled)
    block, pieces = loops.over_pieces()
    pulling = PerChannel(*_at(block, centre, *pull))
    block.call(group_norm.group_norm_backward, *_at(block, delta, x, scale), pulling, *_at(block, dx), pieces)
