"""Pairs of 16-bit integers, held in the lanes of an int32 tile."""

import numpy as np
from llvmlite import ir

from fastbp.simd.bridge import Vector, formula
from fastbp.simd.cpu import PAIRS
from fastbp.simd.functions import multiply_add
from fastbp.simd.values import BUILDER, Tile, call_llvm, lanewise, type_suffix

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


@formula
def count_below(counts: Vector, words: Vector, bound: int) -> Vector:
    """Adds 1 to each half of `counts` where that half of `words` is smaller in magnitude than the bound."""
    builder = BUILDER.get()

    def emit(counts: ir.Value, words: ir.Value, bounds: ir.Value) -> ir.Value:
        halves = _split(words)
        magnitudes = call_llvm(f"llvm.abs.{type_suffix(halves.type)}", halves.type, halves, ir.IntType(1)(0))
        is_below = builder.icmp_signed("<", magnitudes, _split(bounds))
        return builder.bitcast(builder.sub(_split(counts), builder.sext(is_below, halves.type)), counts.type)

    return lanewise(emit, counts, words, bound * 0x10001)


@formula
def both_halves(counts: Vector) -> Vector:
    """The sum of each lane's two counts, as floats."""
    return ((counts & 0xFFFF) + (counts >> 16)).astype(np.float32)


@formula
def no_counts(like: Vector) -> Vector:
    return Tile.full(like.shape, 0, np.int32)
