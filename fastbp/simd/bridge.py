"""Teaches Numba tiles, pointers, static values and formulas.

Kernels are loops, which Numba compiles. What they call between the loops are *formulas*: straight-line Python
over the classes of `values.py`. A formula runs once, at compile time, and leaves its instructions in the kernel,
so a tile never leaves the registers and a formula adds almost nothing to the time to compile.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin, lower_getattr_generic, models, register_model
from numba.np.numpy_support import as_dtype, from_dtype

from fastbp.simd.values import BUILDER, INT64, Address, Scalar, Static, Tile, TileShape, as_index, element_type

# One signature serves the planner's placeholders, Numba's types and a formula's values, so these stay open.
type Pointer = Any
type Index = Any
type Vector = Any  # a tile, often of one vector


class PointerType(types.CPointer):
    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


class TileType(types.Type):
    def __init__(self, dtype: np.dtype, shape: TileShape) -> None:
        self.element, self.shape = dtype, shape
        super().__init__(f"Tile({dtype}, {shape})")


class StaticType(types.Dummy):
    def __init__(self, value: Static) -> None:
        self.value = value
        super().__init__(repr(value))


register_model(PointerType)(models.PointerModel)
register_model(StaticType)(models.OpaqueModel)


@register_model(TileType)
def _tile_model(manager: Any, kind: TileType) -> Any:
    vector = ir.VectorType(element_type(kind.element), kind.shape.lanes)
    return models.PrimitiveModel(manager, kind, ir.ArrayType(vector, kind.shape.rows * kind.shape.vectors))


@templates.infer_getattr
class _StaticAttributes(templates.AttributeTemplate):
    key = StaticType

    def generic_resolve(self, kind: StaticType, name: str) -> Any:
        return types.int64 if isinstance(getattr(kind.value, name, None), int) else None


@lower_getattr_generic(StaticType)
def _static_attribute(context: Any, builder: Any, kind: StaticType, value: Any, name: str) -> ir.Value:
    return INT64(int(getattr(kind.value, name)))


def _llvm_type(kind: types.Type) -> ir.Type:
    return cpu_target.target_context.get_value_type(kind)


def _enter(kind: types.Type, value: ir.Value) -> Any:
    """A Numba value as a formula sees it."""
    builder = BUILDER.get()
    if isinstance(kind, TileType):
        return Tile(cgutils.unpack_tuple(builder, value), kind.element, kind.shape.rows)
    if isinstance(kind, PointerType):
        return Address(value, as_dtype(kind.dtype))
    if isinstance(kind, StaticType):
        return kind.value
    if isinstance(kind, types.BaseTuple):
        members = [_enter(member, builder.extract_value(value, i)) for i, member in enumerate(kind)]
        return kind.instance_class(*members) if isinstance(kind, types.BaseNamedTuple) else tuple(members)
    return None if kind == types.none else Scalar(value, as_dtype(types.unliteral(kind)))


def _leave(result: Any) -> tuple[types.Type, ir.Value]:
    """A formula's result as a Numba type and value."""
    if isinstance(result, Scalar):
        return from_dtype(result.dtype), result.value
    if isinstance(result, Address):
        return PointerType(from_dtype(result.dtype)), result.value
    if isinstance(result, int):
        return types.int64, as_index(result)
    if isinstance(result, Tile):
        return TileType(result.dtype, result.shape), cgutils.pack_array(BUILDER.get(), result.vectors)
    if isinstance(result, tuple):
        kinds, members = zip(*map(_leave, result), strict=True) if result else ((), ())
        kind = types.BaseTuple.from_types(kinds, type(result))
        return kind, cpu_target.target_context.make_tuple(BUILDER.get(), kind, members)
    kind = types.none if result is None else StaticType(result)
    return kind, _llvm_type(kind)(None)


def _emit(function: Callable[..., Any], builder: ir.IRBuilder, kinds: Any, values: Any) -> tuple[types.Type, ir.Value]:
    token = BUILDER.set(builder)
    try:
        return _leave(function(*map(_enter, kinds, values, strict=True)))
    finally:
        BUILDER.reset(token)


def rehearse(function: Callable[..., Any], kinds: Sequence[types.Type]) -> tuple[types.Type, ir.Function]:
    """Runs a formula into a throwaway module, for the type of its result and its instructions."""
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), map(_llvm_type, kinds)), "rehearsal")
    builder = ir.IRBuilder(scratch.append_basic_block())
    kind, value = _emit(function, builder, kinds, scratch.args)
    builder.ret(value)
    return kind, scratch


def _register(function: Callable[..., Any], *overloads: tuple[Any, ...]) -> None:
    """Lets kernels call `function`; with `overloads`, only on arguments of those classes."""
    results: dict[tuple[types.Type, ...], types.Type] = {}

    class Typing(templates.AbstractTemplate):
        key = function

        def generic(self, kinds: tuple[types.Type, ...], keywords: Any) -> Any:
            if overloads and not any(all(map(isinstance, kinds, overload, strict=True)) for overload in overloads):
                return None
            kinds = tuple(map(types.unliteral, kinds))
            if kinds not in results:
                results[kinds] = rehearse(function, kinds)[0]
            return templates.signature(results[kinds], *kinds)

    templates.infer_global(function, types.Function(Typing))
    for overload in overloads or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *overload)(lambda _, builder, call, args: _emit(function, builder, call.args, args)[1])


def formula[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks straight-line code that kernels and other formulas may call, with positional arguments."""
    _register(function)
    return function


for _name in (
    "add",
    "iadd",
    "sub",
    "isub",
    "mul",
    "imul",
    "truediv",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "or_",
    "and_",
):
    _pointers = [(PointerType, types.Integer)] if _name in ("add", "iadd") else []
    _register(getattr(operator, _name), (TileType, types.Type), (types.Number, TileType), *_pointers)
_register(operator.neg, (TileType,))


def _read(kind: types.Type, words: Iterator[Scalar]) -> Any:
    builder = BUILDER.get()
    if isinstance(kind, types.BaseTuple):
        members = [_read(member, words) for member in kind]
        return cpu_target.target_context.make_tuple(builder, kind, members)
    if isinstance(kind, StaticType | types.NoneType):
        return _llvm_type(kind)(None)
    cast = builder.inttoptr if isinstance(kind, PointerType) else builder.bitcast
    return cast(next(words).value, _llvm_type(kind))


def read_arguments(builder: ir.IRBuilder, kinds: Sequence[types.Type], words: ir.Value) -> list[ir.Value]:
    """From an array with one word for each number or pointer."""
    token = BUILDER.set(builder)
    each = iter(Address(words, np.dtype(np.int64)))
    arguments = [_read(kind, each) for kind in kinds]
    BUILDER.reset(token)
    return arguments


def entry_module(name: str, compiled: Any) -> ir.Module:
    """`void name(int64 *words)`, which calls a compiled kernel with one word for each number or pointer."""
    context, kernel = compiled.target_context, compiled.fndesc
    module = context.create_module(name)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT64.as_pointer()]), name)
    builder = ir.IRBuilder(entry.append_basic_block())
    arguments = read_arguments(builder, kernel.argtypes, entry.args[0])
    callee = context.declare_function(module, kernel)
    context.call_conv.call_function(builder, callee, kernel.restype, kernel.argtypes, arguments)
    builder.ret_void()
    return module
