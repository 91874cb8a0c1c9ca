"""The two products of a dense layer whose input is a sparse matrix in CSR form."""

from typing import NamedTuple

from fastbp.kernels.copying import fill_zeros
from fastbp.kernels.matmul import Finish, finished
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.memory import is_null, lanes, load, load_like, store, zeros
from fastbp.simd.values import TileShape


class SparseRows(NamedTuple):
    """Row i is row order[first + i] of the matrix, or row first + i if `order` is null."""

    starts: Pointer
    columns: Pointer
    values: Pointer
    order: Pointer
    first: Index


@kernel
def entries(a: SparseRows, i: int) -> tuple[int, int]:
    row = a.first + i if is_null(a.order) else a.order[a.first + i]
    return a.starts[row], a.starts[row + 1]


@kernel
def sparse_product(
    shape: TileShape, a: SparseRows, w: Pointer, z: Pointer, finish: Finish, rows: int, units: int
) -> None:
    """z = finish(A·W), for W of (features, units). W's rows are read in whole tiles."""
    for i in range(rows):
        start, stop = entries(a, i)
        for j in range(0, units, shape.width):
            sums = zeros(shape, z)
            for entry in range(start, stop):
                sums += load_like(sums, w + (a.columns[entry] * units + j)) * a.values[entry]
            store(z + (i * units + j), finished(sums, finish, j, 0, (0,), units - j), units - j)


@footprint(sparse_product)
def _(
    shape: TileShape, a: SparseRows, w: Pointer, z: Pointer, finish: Finish, rows: Index, units: int, features: int
) -> Accesses:
    yield reads(w, features * units)
    yield reads(finish.bias, units)
    yield writes(z, rows * units)


@kernel
def sparse_gradient(a: SparseRows, delta: Pointer, dw: Pointer, rows: int, units: int, first: int, count: int) -> None:
    """∂W = Aᵀ·δ, for `count` features from `first` on. Parts that take different features never race."""
    fill_zeros(dw + first * units, count * units)
    for i in range(rows):
        start, stop = entries(a, i)
        for entry in range(start, stop):
            target = dw + a.columns[entry] * units
            for j in range(0, units if 0 <= a.columns[entry] - first < count else 0, lanes(dw)):
                term = load(delta + (i * units + j), units - j) * a.values[entry]
                store(target + j, load(target + j, units - j) + term, units - j)


@footprint(sparse_gradient)
def _(a: SparseRows, delta: Pointer, dw: Pointer, rows: Index, units: int, first: Index, count: Index) -> Accesses:
    yield reads(delta, rows * units)
    yield writes(dw, Along(count, units, first), units)
