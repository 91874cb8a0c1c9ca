"""Pairs of 16-bit integers, held in the lanes of an int32 tile."""

import numpy as np
from llvmlite import ir

from fastbp.simd.bridge import Vector, formula
from fastbp.simd.cpu import PAIRS
from fastbp.simd.functions import multiply_add
from fastbp.simd.values import BUILDER, call_llvm, lanewise

ROUNDER = 1.5 * 2**23  # added to a float32, it rounds that to a whole number, and leaves it in the low bits


def _split(words: ir.Value) -> ir.Value:
    return BUILDER.get().bitcast(words, ir.VectorType(ir.IntType(16), 2 * words.type.count))


def multiply_add_pairs(a: Vector, b: Vector, sums: Vector) -> Vector:
    """sums + a.low·b.low + a.high·b.high, exactly, and so the same with either instruction."""

    def emit(a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
        if PAIRS.accumulates:
            return call_llvm(PAIRS.instruction, sums.type, sums, a, b)
        return BUILDER.get().add(sums, call_llvm(PAIRS.instruction, sums.type, _split(a), _split(b)))

    return lanewise(emit, a, b, sums)


@formula
def paired(low: Vector, high: Vector, scale: Vector) -> Vector:
    """low·scale and high·scale, rounded. Both must fit 16 bits."""
    low, high = (multiply_add(half, scale, ROUNDER).view(np.int32) for half in (low, high))
    return (low & 0xFFFF) | (high << 16)
