"""Formulas that move tiles between memory and registers, and rearrange them there.

Where a function takes `count`, only the first `count` numbers of each row are touched, and a load gives zeros
for the rest. A count beyond the tile's width means all of them, so a loop can simply pass what remains.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.cpu import CPU
from fastbp.simd.functions import where
from fastbp.simd.values import (
    BUILDER,
    INT32,
    INT64,
    Address,
    Scalar,
    Tile,
    TileShape,
    as_index,
    call_llvm,
    element_type,
    shuffle,
    type_suffix,
)


def _either(condition: ir.Value, usual: Callable[[], list], otherwise: Callable[[], list]) -> list[ir.Value]:
    """Emits a branch, and returns the values of whichever side ran."""
    builder, sides = BUILDER.get(), []
    with builder.if_else(condition, likely=True) as branches:
        for branch, emit in zip(branches, (usual, otherwise), strict=True):
            with branch:
                sides.append((emit(), builder.block))
    merged = [builder.phi(value.type) for value in sides[0][0]]
    for values, block in sides:
        for phi, value in zip(merged, values, strict=True):
            phi.add_incoming(value, block)
    return merged


def _at_least(count: Index, width: int) -> ir.Value:
    return BUILDER.get().icmp_signed(">=", as_index(count), INT64(width))


def _as_vector(pointer: Address, lanes: int) -> ir.Value:
    return BUILDER.get().bitcast(pointer.value, ir.VectorType(element_type(pointer.dtype), lanes).as_pointer())


def _vector_pointers(shape: TileShape, rows: Sequence[Address]) -> list[ir.Value]:
    return [_as_vector(row + v * shape.lanes, shape.lanes) for row in rows for v in range(shape.vectors)]


def _masks(shape: TileShape, count: Index) -> list[ir.Value]:
    return (column_numbers(shape, np.dtype(np.int32)) < count).vectors * shape.rows


def column_numbers(shape: TileShape, dtype: np.dtype) -> Tile:
    """One row holding 0, 1, 2, …"""
    numbers = np.arange(shape.width, dtype=dtype).reshape(shape.vectors, shape.lanes).tolist()
    return Tile([ir.VectorType(element_type(dtype), shape.lanes)(vector) for vector in numbers], dtype)


@formula
def lanes(pointer: Pointer) -> int:
    """How many of this pointer's numbers fill a vector."""
    return CPU.lanes(pointer.dtype)


@formula
def one_vector(pointer: Pointer) -> TileShape:
    return TileShape(1, 1, lanes(pointer))


@formula
def one_line(pointer: Pointer) -> TileShape:
    """One row that fills a cache line."""
    return TileShape(1, 64 // CPU.vector_bytes, lanes(pointer))


@formula
def splat(number: Index, like: Pointer) -> Vector:
    """A vector of one number, in a pointer's type."""
    return Tile.full(one_vector(like), number, like.dtype)


@formula
def repeated(vector: Vector, shape: TileShape) -> Vector:
    """A row of this shape, in the registers of one vector."""
    return Tile(vector.vectors * shape.vectors, vector.dtype)


@formula
def zeros(shape: TileShape, like: Pointer) -> Vector:
    return Tile.full(shape, 0, like.dtype)


@formula
def lane_numbers(like: Pointer) -> Vector:
    return column_numbers(one_vector(like), like.dtype)


@formula
def only(row: Vector, count: Index, filler: Index = 0) -> Vector:
    """The first `count` numbers of a row, and `filler` for the rest."""

    def filled() -> list[ir.Value]:
        return where(column_numbers(row.shape, row.dtype) < count, row, filler).vectors

    return Tile(_either(_at_least(count, row.shape.width), lambda: row.vectors, filled), row.dtype)


@formula
def magnitude_mask(like: Pointer, count: Index) -> Vector:
    """For `magnitudes` of a vector's first `count` numbers."""
    bits = np.dtype(f"i{like.dtype.itemsize}")
    numbers = column_numbers(one_vector(like), bits)
    return where(numbers < count, Tile.full(numbers.shape, np.iinfo(bits).max, bits), 0)


@formula
def magnitudes(tile: Vector, mask: Vector) -> Vector:
    """|tile|, and zeros for whatever the mask leaves out, in one instruction a vector."""
    return (tile.view(mask.dtype) & mask).view(tile.dtype)


@formula
def load_or(pointer: Pointer, count: Index, filler: Index) -> Vector:
    """As `load`, with `filler` in place of the zeros."""
    return only(load(pointer, count), count, filler)


def _row_numbers(shape: TileShape, count: Index) -> list[Index]:
    """0, 1, 2, … for a tile's rows. Those from `count` on repeat the last, so that a partial tile stays in bounds."""
    if count is None:
        return list(range(shape.rows))
    clamped = [call_llvm("llvm.smin.i64", INT64, INT64(row), as_index(count - 1)) for row in range(1, shape.rows)]
    return [0, *(Scalar(row, np.dtype(np.int64)) for row in clamped)]


@formula
def strided(shape: TileShape, stride: Index, count: Index = None) -> tuple[Index, ...]:
    """The offsets of a tile's rows, where `count` rows are evenly spaced."""
    return tuple(stride * row for row in _row_numbers(shape, count))


@formula
def offset_of(axis: Pointer, position: Index) -> Index:
    """Along an axis that is either a table of offsets or one stride."""
    return axis[position] if isinstance(axis, Address) else axis * position


@formula
def rows_at(shape: TileShape, axis: Pointer, first: Index, count: Index) -> tuple[Index, ...]:
    """The offsets of a tile's rows from row `first`, of `count`."""
    return tuple(offset_of(axis, first + row) for row in _row_numbers(shape, count - first))


@formula
def look_up(shape: TileShape, axis: Pointer, first: Index, count: Index) -> tuple[Index, ...]:
    """As `rows_at`, but a strided axis must have room for the whole tile, which is faster."""
    if isinstance(axis, Address):
        return rows_at(shape, axis, first, count)
    return tuple(axis * (first + row) for row in range(shape.rows))


def _load(shape: TileShape, rows: list[Address], count: Index, use: Callable[[Tile], Tile]) -> Tile:
    """`use(the loaded tile)`, emitted on each side of the branch, so that the loads need no registers of their own."""
    builder, pointers = BUILDER.get(), _vector_pointers(shape, rows)
    kind, dtype = pointers[0].type.pointee, rows[0].dtype

    def whole() -> list[ir.Value]:
        return use(Tile([builder.load(pointer, align=1) for pointer in pointers], dtype, shape.rows)).vectors

    def masked() -> list[ir.Value]:
        name, pairs = f"llvm.masked.load.{type_suffix(kind)}.p0", zip(pointers, _masks(shape, count), strict=True)
        vectors = [call_llvm(name, kind, pointer, INT32(1), mask, kind(None)) for pointer, mask in pairs]
        return use(Tile(vectors, dtype, shape.rows)).vectors

    return Tile(whole() if count is None else _either(_at_least(count, shape.width), whole, masked), dtype, shape.rows)


@formula
def load_tile(shape: TileShape, base: Pointer, offsets: Sequence[Index], count: Index = None) -> Vector:
    """tile[i, j] = base[offsets[i] + j]. The offsets may be the pointers, and the base a number."""
    return _load(shape, [base + offset for offset in offsets], count, lambda tile: tile)


def combine_with(
    tile: Tile, combine: Callable[[Tile, Tile], Tile], base: Pointer, offsets: Sequence[Index], count: Index
) -> Tile:
    """combine(tile, load_tile(…)), for a tile that fills the registers."""
    return _load(tile.shape, [base + offset for offset in offsets], count, partial(combine, tile))


def _store_in_halves(rows: list[Address], pieces: list[list[ir.Value]], count: ir.Value) -> None:
    """Stores the first `count` numbers of each row of vectors: whole vectors, then half of one, a quarter, …"""
    builder, size = BUILDER.get(), pieces[0][0].type.count
    done = Scalar(INT64(0), np.dtype(np.int64))
    while size:
        for _ in range(len(pieces[0]) - 1):
            fits = _at_least(Scalar(count, done.dtype) - done, size)
            with builder.if_then(fits):
                for row, vectors in zip(rows, pieces, strict=True):
                    builder.store(vectors[0], _as_vector(row + done, size), align=1)
            done += Scalar(builder.select(fits, INT64(size), INT64(0)), done.dtype)
            pieces = [[builder.select(fits, b, a) for a, b in pairwise(p)] for p in pieces]
        size //= 2
        if size:
            pieces = [[shuffle(p[0], p[0], range(start, start + size)) for start in (0, size)] for p in pieces]


@formula
def store_tile(base: Pointer, offsets: Sequence[Index], tile: Vector, count: Index = None) -> None:
    """base[offsets[i] + j] = tile[i, j]. Where offsets repeat, the first of those rows stays."""
    builder, shape, rows = BUILDER.get(), tile.shape, [base + offset for offset in offsets[::-1]]
    tile, pointers = Tile.stack(tile.split()[::-1]).astype(base.dtype), _vector_pointers(shape, rows)

    def whole() -> list[ir.Value]:
        for vector, pointer in zip(tile.vectors, pointers, strict=True):
            builder.store(vector, pointer, align=1)
        return []

    def in_part() -> list[ir.Value]:
        if CPU.masked_stores:
            for vector, pointer, mask in zip(tile.vectors, pointers, _masks(shape, count), strict=True):
                name = f"llvm.masked.store.{type_suffix(vector.type)}.p0"
                call_llvm(name, ir.VoidType(), vector, pointer, INT32(1), mask)
        else:
            _store_in_halves(rows, [row.vectors for row in tile.split()], as_index(count))
        return []

    if count is None:
        whole()
    else:
        _either(_at_least(count, shape.width), whole, in_part)


@formula
def load(pointer: Pointer, count: Index = None) -> Vector:
    return load_tile(one_vector(pointer), pointer, [0], count)


@formula
def load_like(like: Vector, pointer: Pointer, count: Index = None) -> Vector:
    """One row as wide as `like`, whatever the pointer's type."""
    return load_tile(like.split()[0].shape, pointer, [0], count)


@formula
def load_spaced(row: Pointer, stride: Index, first: Index, count: Index) -> Vector:
    """row[first·stride], row[(first + 1)·stride], …, for a stride that may be None. Lanes from `count` on are spare."""
    if stride is None:
        return load(row + first, count)
    vector = splat(0, row).vectors[0]
    for lane, offset in enumerate(strided(square_tile(row), stride, count)):
        vector = BUILDER.get().insert_element(vector, row[first * stride + offset].value, INT32(lane))
    return Tile([vector], row.dtype)


@formula
def store(pointer: Pointer, row: Vector, count: Index = None) -> None:
    store_tile(pointer, [0], row, count)


@formula
def cast(tile: Vector, like: Pointer) -> Vector:
    return tile.astype(like.dtype)


@formula
def prefetch(pointer: Pointer) -> None:
    """Starts to fetch a cache line, for reading, into the first cache. Any address is safe."""
    address = BUILDER.get().bitcast(pointer.value, cgutils.voidptr_t)
    call_llvm("llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))


@formula
def prefetch_far(address: Index) -> None:
    """As `prefetch`, into the second cache, for what is not needed soon."""
    pointer = BUILDER.get().inttoptr(as_index(address), cgutils.voidptr_t)
    call_llvm("llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(2), INT32(1))


@formula
def square_tile(like: Pointer) -> TileShape:
    return TileShape(lanes(like), 1, lanes(like))


@formula
def transposed(square: Vector) -> Vector:
    """A square tile's transpose, by swapping ever larger blocks across the diagonal."""
    rows, size = list(square.vectors), square.rows
    for block in (1 << bit for bit in range(size.bit_length() - 1)):
        low = [size + j - block if j & block else j for j in range(size)]
        for i in (i for i in range(size) if not i & block):
            pair = rows[i], rows[i + block]
            rows[i], rows[i + block] = shuffle(*pair, low), shuffle(*pair, [j + block for j in low])
    return Tile(rows, square.dtype, size)


@formula
def local(size: Index, like: Pointer) -> Pointer:
    """Room on the kernel's stack for `size` numbers. In a loop, each turn would take more."""
    builder = BUILDER.get()
    room = builder.alloca(element_type(like.dtype), size=as_index(size))
    room.align = 64
    return Address(room, like.dtype)


@formula
def inside_or(position: Index, size: Index, inside: Pointer, outside: Pointer) -> Pointer:
    """`inside` if 0 ≤ position < size, without a branch."""
    builder = BUILDER.get()
    within = builder.icmp_unsigned("<", as_index(position), as_index(size))
    return Address(builder.select(within, inside.value, outside.value), inside.dtype)


@formula
def address_of(pointer: Pointer) -> Index:
    return Scalar(BUILDER.get().ptrtoint(pointer.value, INT64), np.dtype(np.int64))


@formula
def pointer_at(address: Index, like: Pointer) -> Pointer:
    """The opposite of `address_of`."""
    return Address(BUILDER.get().inttoptr(as_index(address), like.value.type), like.dtype)


@formula
def is_null(pointer: Pointer) -> Index:
    return Scalar(cgutils.is_null(BUILDER.get(), pointer.value), np.dtype(bool))


def unless_null(pointer: Pointer, tile: Tile, compute: Callable[[], Tile]) -> Tile:
    """`compute()`, or `tile` if the pointer is null."""
    return Tile(_either(is_null(pointer).value, lambda: tile.vectors, lambda: compute().vectors), tile.dtype, tile.rows)
