"""Formulas for the processor and the compiler: calls, atomics, a clock and the floating-point mode."""

from dataclasses import replace

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.cpu import IS_ARM, IS_X86, VECTOR_REGISTER
from fastbp.simd.values import BUILDER, INT32, INT64, Scalar, as_index, call_llvm

FLUSH_TO_ZERO = 0x8040 if IS_X86 else 1 << 24  # the bits of the floating-point mode that treat denormals as 0


def _index(value: ir.Value) -> Scalar:
    return Scalar(value, np.dtype(np.int64))


@formula
def call_address(address: Index, *words: Pointer) -> Index:
    """Calls the C function at this address on pointers or integers. Returns the word that it gives, if any."""
    builder, arguments = BUILDER.get(), [word.value for word in words]
    signature = ir.FunctionType(INT64, [argument.type for argument in arguments])
    return _index(builder.call(builder.inttoptr(as_index(address), signature.as_pointer()), arguments))


@formula
def atomic_load(pointer: Pointer) -> Index:
    return _index(BUILDER.get().load_atomic(pointer.value, "acquire", 8))


@formula
def atomic_add(pointer: Pointer, amount: Index) -> Index:
    """Returns what the word held."""
    return _index(BUILDER.get().atomic_rmw("add", pointer.value, as_index(amount), "acq_rel"))


@formula
def atomic_swap(pointer: Pointer, new: Index) -> Index:
    """Writes `new`, and returns what the word held."""
    return _index(BUILDER.get().atomic_rmw("xchg", pointer.value, as_index(new), "acq_rel"))


@formula
def atomic_replace(pointer: Pointer, expected: Index, new: Index) -> Index:
    """Writes `new` if the word holds `expected`, and tells whether it did."""
    builder = BUILDER.get()
    outcome = builder.cmpxchg(pointer.value, as_index(expected), as_index(new), "acq_rel", "acquire")
    return Scalar(builder.extract_value(outcome, 1), np.dtype(bool))


@formula
def pause() -> None:
    """Tells the core that it is in a waiting loop."""
    if IS_X86:
        call_llvm("llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        call_llvm("llvm.aarch64.hint", ir.VoidType(), INT32(1))


def _empty_assembly(*vectors: ir.Value) -> None:
    """LLVM must have these in registers here, and may neither copy this point nor move a load past it."""
    signature = ir.FunctionType(ir.VoidType(), [vector.type for vector in vectors])
    nothing = ir.InlineAsm(signature, "", ",".join(str(VECTOR_REGISTER) * len(vectors)), side_effect=True)
    BUILDER.get().call(nothing, vectors, attrs=("convergent", "nounwind"))


@formula
def finish_first(tile: Vector) -> None:
    """Keeps later loads behind the work on this tile. Left alone, LLVM may load so far ahead that it runs out of
    registers, and keeps sums in memory. It emits no instruction, and the loop around it is not unrolled."""
    _empty_assembly(*(tile.vectors if VECTOR_REGISTER else ()))


@formula
def do_not_unroll() -> None:
    """Keeps the loop around it as it is written, which is faster for one of a few turns. It emits no instruction."""
    _empty_assembly()


@formula
def opaque(number: Index) -> Index:
    """The same index or pointer, in a register. LLVM cannot see where it comes from, and so leaves the addresses of a
    loop as they are written: its own choice often takes twice the instructions. It emits none."""
    kind = number.value.type
    unchanged = ir.InlineAsm(ir.FunctionType(kind, [kind]), "", "=r,0")
    return replace(number, value=BUILDER.get().call(unchanged, [number.value], attrs=("nounwind",)))


@formula
def clock() -> Index:
    """Ticks, at a steady but unknown rate."""
    return _index(call_llvm("llvm.readcyclecounter", INT64))


@formula
def float_mode() -> Index:
    builder = BUILDER.get()
    if IS_X86:
        slot = cgutils.alloca_once(builder, INT32)
        call_llvm("llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        return _index(builder.zext(builder.load(slot), INT64))
    return _index(call_llvm("llvm.aarch64.get.fpcr", INT64) if IS_ARM else INT64(0))


@formula
def set_float_mode(mode: Index) -> None:
    builder = BUILDER.get()
    if IS_X86:
        slot = cgutils.alloca_once_value(builder, builder.trunc(as_index(mode), INT32))
        call_llvm("llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    elif IS_ARM:
        call_llvm("llvm.aarch64.set.fpcr", ir.VoidType(), as_index(mode))
