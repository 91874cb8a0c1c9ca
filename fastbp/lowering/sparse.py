"""A dense layer on sparse input, which stays sparse."""

from dataclasses import dataclass

from fastbp.kernels import sparse
from fastbp.lowering.epilogues import Epilogue
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.cpu import CPU
from fastbp.simd.values import TileShape


@dataclass(frozen=True, eq=False, kw_only=True)
class SparseBatch(Tensor):
    """A batch that only a dense layer can read."""

    rows: sparse.SparseRows


def forward(plan: Plan, x: SparseBatch, w: Reference, units: int, epilogue: Epilogue) -> Tensor:
    z = plan.tensor((units,))
    block = plan.rows(1, units)
    tile = TileShape(1, 4, CPU.lanes(plan.dtype))
    rows = x.rows._replace(first=x.rows.first + block.sample + block.first)
    finish = epilogue.finish(plan.dtype)
    block.call(sparse.sparse_product, tile, rows, w, block.of(z), finish, block.count, units, features=x.channels)
    return z


def weight_gradient(plan: Plan, x: SparseBatch, delta: Tensor, out: Reference) -> None:
    block = plan.split(x.channels)
    block.call(sparse.sparse_gradient, x.rows, delta.data, out, plan.batch, delta.channels, block.first, block.count)
