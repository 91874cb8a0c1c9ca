"""Transposes, by the kernel that packs weights."""

import numpy as np

from fastbp.kernels import matmul
from fastbp.passes.products import steps
from fastbp.passes.reductions import LINE
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor


def transpose_samples(plan: Plan, x: Tensor, rows: int) -> Tensor:
    """Each sample, seen as a matrix of this many rows, transposed."""
    columns = x.size // rows
    if 1 in (rows, columns):
        return x
    y, block = plan.tensor((columns, rows)), plan.rows(1, x.size)
    packing = matmul.Packing(block.count, steps(block.capacity, x.size).repeat(2), columns, rows, columns, rows, 0)
    block.call(matmul.pack_transposed, block.of(x), block.of(y), packing)
    return y


def transpose(plan: Plan, source: Reference, target: Reference, rows: int, columns: int) -> None:
    """One large matrix. A part writes a few whole rows at a time."""
    block = plan.split(columns, LINE, chunk=LINE)
    packing = matmul.Packing(1, np.zeros(2, np.int64), block.count, rows, columns, rows, 0)
    block.call(matmul.pack_transposed, source + block.first, target + block.first * rows, packing)
