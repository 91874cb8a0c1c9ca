"""Column sums, which give bias gradients, and the sum over the parts' shares of a gradient."""

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from fastbp.kernels.copying import fill_zeros
from fastbp.runtime.compiler import OPTIONS, kernel
from fastbp.runtime.runner import share
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.functions import lane_sum
from fastbp.simd.memory import cast, lanes, load, load_like, one_line, splat, store, zeros

BLOCK_ROWS = 32  # summed in the data's own type; the sums of blocks are added in float64
LONG_ROW, STREAMS = 1024, 8  # the processor fetches ahead along this many rows of at least a page


@kernel
def column_sums(delta: Pointer, totals: Pointer, rows: int, columns: int, accumulate: int) -> None:
    """totals[j] = Σᵢ δ[i, j], or that added to it. δ is (rows, columns), and totals is float64."""
    height = STREAMS if columns >= LONG_ROW else BLOCK_ROWS
    for top in range(0, max(rows, 1), height):
        bottom = min(top + height, rows)
        for j in range(0, columns, lanes(delta)):
            even = odd = splat(0, delta)  # two sums, so that one addition need not wait for the last
            for i in range(top, bottom - 1, 2):
                even += load(delta + (i * columns + j), columns - j)
                odd += load(delta + ((i + 1) * columns + j), columns - j)
            if (bottom - top) % 2:
                even += load(delta + ((bottom - 1) * columns + j), columns - j)
            total = cast(even + odd, totals)
            if accumulate or top:
                total += load_like(total, totals + j, columns - j)
            store(totals + j, total, columns - j)


@kernel
def sum_parts(shares: Pointer, stride: int, parts: int, total: Pointer, count: int) -> None:
    """total[i] = Σₚ shares[p·stride + i], always in the same order."""
    for i in range(0, count, lanes(shares)):
        value = load(shares + i, count - i)
        for part in range(1, parts):
            value += load(shares + (part * stride + i), count - i)
        store(total + i, value, count - i)


@kernel
def plane_sums(delta: Pointer, totals: Pointer, first: int, count: int, channels: int, plane: int) -> None:
    """totals[c] = Σₙᵢ δ[n, c, i], over `count` planes (n, c) from `first` on. totals is float64."""
    line = one_line(delta)
    fill_zeros(totals, channels)
    for row in range(first, first + count):
        for left in range(0, plane, BLOCK_ROWS * line.width):
            total = zeros(line, delta)
            for i in range(left, min(left + BLOCK_ROWS * line.width, plane), line.width):
                total += load_like(total, delta + (row * plane + i), plane - i)
            totals[row % channels] += lane_sum(total)


class Terms(NamedTuple):
    """δ is (rows, channels, plane). With planes of 1, `joined` rows at a time count as one wider row."""

    rows: int
    channels: int
    plane: int
    joined: int
    stride: int  # between the parts' totals


@kernel
def part_sums(delta: Pointer, totals: Pointer, terms: Terms, part: Index, parts: int) -> None:
    """totals[c] = the sum of channel c over one part of δ."""
    rows, channels, plane, joined, _ = terms
    first, count = share(rows * channels if plane > 1 else rows, part, parts)
    if plane > 1:
        plane_sums(delta, totals, first, count, channels, plane)
    else:
        column_sums(delta + first * channels, totals, count // joined, joined * channels, 0)
        sum_parts(totals, channels, joined, totals, channels)
        column_sums(delta + (first + count - count % joined) * channels, totals, count % joined, channels, 1)


@njit(parallel=True, nogil=True, **OPTIONS)
def parallel_channel_sums(totals: Pointer, delta: Pointer, out: Pointer, terms: Terms, parts: int) -> None:
    """out[c] = Σₙᵢ δ[n, c, i], on all cores. `totals` is room for each part's sums in float64."""
    for part in prange(parts):
        part_sums(delta, totals + np.int64(part) * terms.stride, terms, np.int64(part), parts)
    sum_parts(totals, terms.stride, parts, out, terms.channels)
