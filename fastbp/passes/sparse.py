"""A dense layer on sparse input, which stays sparse."""

from dataclasses import dataclass

from fastbp.kernels import sparse
from fastbp.passes.elementwise import Epilogue
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.cpu import CPU
from fastbp.simd.values import Shape


@dataclass(frozen=True)
class SparseBatch(Tensor):
    """A batch that only a dense layer can read."""

    rows: sparse.SparseRows


def forward(plan: Plan, x: SparseBatch, w: Reference, units: int, epilogue: Epilogue) -> Tensor:
    z, block, tile = plan.tensor((units,)), plan.rows(1, units), Shape(1, 4, CPU.lanes(plan.dtype))
    rows = x.rows._replace(first=x.rows.first + block.sample + block.first)
    block.call(sparse.sparse_product, tile, rows, w, block.of(z), epilogue.finish(plan.dtype), block.count, units)
    return z


def weight_gradient(plan: Plan, x: SparseBatch, delta: Tensor, out: Reference) -> None:
    block = plan.split(x.channels)
    block.call(sparse.sparse_gradient, x.rows, delta.data, out, plan.batch, delta.channels, block.first, block.count)
