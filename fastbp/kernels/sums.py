"""Column sums, which give bias gradients, and the sum over the parts' shares of a gradient."""

import numpy as np
from numba import njit, prange

from fastbp.runtime.compiler import OPTIONS, kernel
from fastbp.runtime.runner import share
from fastbp.simd.bridge import Pointer
from fastbp.simd.memory import cast, lanes, load, load_like, splat, store

BLOCK_ROWS = 32  # summed in the data's own type; the sums of blocks are added in float64


@kernel
def column_sums(delta: Pointer, totals: Pointer, rows: int, columns: int, accumulate: int) -> None:
    """totals[j] = Σᵢ δ[i, j], or that added to it. δ is (rows, columns), and totals is float64."""
    for top in range(0, max(rows, 1), BLOCK_ROWS):
        bottom = min(top + BLOCK_ROWS, rows)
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


@njit(parallel=True, nogil=True, **OPTIONS)
def parallel_column_sums(delta: Pointer, totals: Pointer, stride: int, rows: int, columns: int, parts: int) -> None:
    """totals[p·stride + j] = the sum of column j over part p of δ's rows, on all cores."""
    for part in prange(parts):
        first, count = share(rows, np.int64(part), parts)
        column_sums(delta + first * columns, totals + np.int64(part) * stride, count, columns, 0)
