"""The values that a formula computes with. Arithmetic on them emits LLVM instructions."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, ClassVar

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike

BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")
INT32, INT64 = ir.IntType(32), ir.IntType(64)


class Static:
    """Base of the frozen dataclasses whose value a kernel is compiled for. The repr must identify the value."""


@dataclass(frozen=True)
class TileShape(Static):
    """A register tile: `rows` rows of `vectors` vectors of `lanes` numbers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def element_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


def call_llvm(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    builder = BUILDER.get()
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def type_suffix(vector: ir.VectorType) -> str:
    """How LLVM names this type in an intrinsic: v8f32."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def shuffle(first: ir.Value, second: ir.Value, picks: Sequence[int]) -> ir.Value:
    return BUILDER.get().shuffle_vector(first, second, ir.VectorType(INT32, len(picks))(list(picks)))


def convert(value: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
    """A scalar or vector as another element type."""
    builder, kind = BUILDER.get(), element_type(target)
    if isinstance(value.type, ir.VectorType):
        kind = ir.VectorType(kind, value.type.count)
    if value.type == kind:
        return value
    wider = target.itemsize > source.itemsize or source.kind == "b"
    if source.kind == "f":
        cast = builder.fptosi if target.kind != "f" else builder.fpext if wider else builder.fptrunc
    elif target.kind == "f":
        cast = builder.sitofp if source.kind == "i" else builder.uitofp
    else:
        cast = builder.trunc if not wider else builder.sext if source.kind == "i" else builder.zext
    return cast(value, kind)


@dataclass(frozen=True)
class Scalar:
    """A number that is known only when the kernel runs. Its arithmetic is for indices."""

    value: ir.Value
    dtype: np.dtype

    def _index_arithmetic(self, instruction: str, other: Any) -> Any:
        if not isinstance(other, int | Scalar):
            return NotImplemented
        return Scalar(getattr(BUILDER.get(), instruction)(as_index(self), as_index(other)), np.dtype(np.int64))

    __add__ = __radd__ = partialmethod(_index_arithmetic, "add")
    __mul__ = __rmul__ = partialmethod(_index_arithmetic, "mul")
    __sub__ = partialmethod(_index_arithmetic, "sub")


def as_scalar(number: Any, dtype: DTypeLike) -> ir.Value:
    """A Python number or a Scalar as an LLVM value."""
    dtype = np.dtype(dtype)
    if isinstance(number, Scalar):
        return convert(number.value, number.dtype, dtype)
    return element_type(dtype)(float(number) if dtype.kind == "f" else int(number))


def as_index(number: Any) -> ir.Value:
    return as_scalar(number, np.int64)


@dataclass(frozen=True)
class Address:
    """A typed pointer. Adding an integer moves it by that many elements."""

    value: ir.Value
    dtype: np.dtype

    def __add__(self, offset: Any) -> Address:
        return Address(BUILDER.get().gep(self.value, [as_index(offset)]), self.dtype)

    __radd__ = __add__

    def __getitem__(self, offset: Any) -> Scalar:
        return Scalar(BUILDER.get().load((self + offset).value), self.dtype)

    def __setitem__(self, offset: Any, number: Scalar) -> None:
        BUILDER.get().store(as_scalar(number, self.dtype), (self + offset).value)


@dataclass(frozen=True, eq=False)
class Tile:
    """Rows of vectors, held in registers. It acts as a NumPy array does: numbers and single rows broadcast."""

    vectors: list[ir.Value]  # row after row
    dtype: np.dtype
    rows: int = 1

    numpy_functions: ClassVar[dict[Any, Callable[..., Tile]]] = {}  # filled by functions.py

    @property
    def shape(self) -> TileShape:
        return TileShape(self.rows, len(self.vectors) // self.rows, self.vectors[0].type.count)

    @staticmethod
    def full(shape: TileShape, number: Any, dtype: DTypeLike) -> Tile:
        dtype = np.dtype(dtype)
        kind = ir.VectorType(element_type(dtype), shape.lanes)
        first = BUILDER.get().insert_element(kind(None), as_scalar(number, dtype), INT32(0))
        return Tile([shuffle(first, first, [0] * shape.lanes)] * (shape.rows * shape.vectors), dtype, shape.rows)

    @staticmethod
    def stack(rows: Sequence[Tile]) -> Tile:
        return Tile([vector for row in rows for vector in row.vectors], rows[0].dtype, len(rows))

    def split(self) -> list[Tile]:
        """Its rows."""
        count = self.shape.vectors
        return [Tile(self.vectors[row * count : (row + 1) * count], self.dtype) for row in range(self.rows)]

    def astype(self, dtype: DTypeLike) -> Tile:
        target = np.dtype(dtype)
        return lanewise(lambda vector: convert(vector, self.dtype, target), self, result=target)

    def view(self, dtype: DTypeLike) -> Tile:
        """The same bits as another type."""
        kind = ir.VectorType(element_type(np.dtype(dtype)), self.shape.lanes)
        return lanewise(lambda vector: BUILDER.get().bitcast(vector, kind), self, result=dtype)

    def _arithmetic(self, on_floats: str | None, on_integers: str | None, other: Any, swap: bool = False) -> Tile:
        builder, operands = BUILDER.get(), (other, self) if swap else (self, other)
        if number_type(operands).kind == "f":
            return lanewise(lambda a, b: getattr(builder, str(on_floats))(a, b, flags=("contract",)), *operands)
        return lanewise(getattr(builder, str(on_integers)), *operands)

    def _compare(self, relation: str, other: Any) -> Tile:
        builder = BUILDER.get()
        on_floats = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        compare = {"f": on_floats, "i": builder.icmp_signed}.get(self.dtype.kind, builder.icmp_unsigned)
        return lanewise(lambda a, b: compare(relation, a, b), self, other, result=bool)

    __add__ = __radd__ = partialmethod(_arithmetic, "fadd", "add")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "fmul", "mul")
    __sub__ = partialmethod(_arithmetic, "fsub", "sub")
    __rsub__ = partialmethod(_arithmetic, "fsub", "sub", swap=True)
    __truediv__ = partialmethod(_arithmetic, "fdiv", None)
    __rtruediv__ = partialmethod(_arithmetic, "fdiv", None, swap=True)
    __and__ = partialmethod(_arithmetic, None, "and_")
    __or__ = partialmethod(_arithmetic, None, "or_")
    __xor__ = partialmethod(_arithmetic, None, "xor")
    __lshift__ = partialmethod(_arithmetic, None, "shl")
    __rshift__ = partialmethod(_arithmetic, None, "lshr")
    __lt__ = partialmethod(_compare, "<")
    __le__ = partialmethod(_compare, "<=")
    __gt__ = partialmethod(_compare, ">")
    __ge__ = partialmethod(_compare, ">=")
    __eq__ = partialmethod(_compare, "==")
    __ne__ = partialmethod(_compare, "!=")

    def __neg__(self) -> Tile:
        return lanewise(BUILDER.get().fneg, self)

    def __abs__(self) -> Tile:
        return self._numpy(np.absolute, self)

    def __pow__(self, exponent: Any) -> Tile:
        return self._numpy(np.power, self, exponent)

    def __rpow__(self, base: Any) -> Tile:
        return self._numpy(np.power, base, self)

    def __bool__(self) -> bool:
        raise TypeError("a vector is neither true nor false: choose with np.where, not with if, min or max")

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any) -> Tile:
        return self._numpy(function, *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Tile:
        return self._numpy(function, *operands, **options)

    def _numpy(self, function: Any, *operands: Any, **options: Any) -> Tile:
        if function not in self.numpy_functions:
            known = ", ".join(sorted(known.__name__ for known in self.numpy_functions))
            raise TypeError(f"{function.__name__} has no vector form; these of NumPy's functions have: {known}")
        operands = tuple(operand.item() if isinstance(operand, np.generic) else operand for operand in operands)
        return self.numpy_functions[function](*operands, **options)


def number_type(operands: Sequence[Any]) -> np.dtype:
    """The type to compute in: that of the tiles, so that a number never widens them. Masks count as 0 and 1."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, Tile) and operand.dtype != bool]
    if dtypes:
        return np.result_type(*dtypes)
    return np.dtype(bool if all(isinstance(operand, Tile) for operand in operands) else np.float64)


def broadcast(operands: Sequence[Any], dtype: np.dtype, shape: TileShape) -> list[list[ir.Value]]:
    """The vectors of each operand, as a tile of this type and shape."""
    tiles = [o if isinstance(o, Tile) else Tile.full(shape, o, dtype) for o in operands]
    return [[convert(v, tile.dtype, dtype) for v in tile.vectors] * (shape.rows // tile.rows) for tile in tiles]


def largest_shape(operands: Sequence[Any]) -> TileShape:
    return max((operand.shape for operand in operands if isinstance(operand, Tile)), key=lambda shape: shape.rows)


def lanewise(emit: Callable[..., ir.Value], *operands: Any, result: DTypeLike | None = None) -> Tile:
    """Emits one instruction for each vector of the operands."""
    dtype, shape = number_type(operands), largest_shape(operands)
    vectors = [emit(*group) for group in zip(*broadcast(operands, dtype, shape), strict=True)]
    return Tile(vectors, dtype if result is None else np.dtype(result), shape.rows)
