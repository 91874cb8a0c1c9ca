"""Column sums, which give bias gradients, and the sum over the parts' shares of a gradient."""

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from fastbp.kernels.copying import fill_zeros
from fastbp.runtime.compiler import OPTIONS, kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.runtime.jobs import Job, is_last, share
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.functions import lane_sum
from fastbp.simd.memory import cast, lanes, load, load_like, one_line, prefetch, store, zeros
from fastbp.simd.system import do_not_unroll

BLOCK_ROWS = 32  # summed in the data's own type; the sums of blocks are added in float64
LONG_ROW, STREAMS = 1024, 8  # the processor fetches ahead along this many rows of at least a page


@kernel
def column_sums(delta: Pointer, totals: Pointer, rows: int, columns: int, accumulate: int) -> None:
    """totals[j] = Σᵢ δ[i, j], or that added to it. δ is (rows, columns), and totals is float64."""
    height, line = STREAMS if columns >= LONG_ROW else BLOCK_ROWS, one_line(delta)
    for top in range(0, max(rows, 1), height):
        bottom = min(top + height, rows)
        ahead = delta + bottom * columns  # the next block, in order, for reads down the columns are not foreseen
        for j in range(0, columns, line.width):
            even = odd = zeros(line, delta)  # two sums, so that one addition need not wait for the last
            for i in range(top, bottom - 1, 2):
                prefetch(ahead)
                prefetch(ahead + line.width)
                ahead += 2 * line.width
                even += load_like(even, delta + (i * columns + j), columns - j)
                odd += load_like(even, delta + ((i + 1) * columns + j), columns - j)
            if (bottom - top) % 2:
                even += load_like(even, delta + ((bottom - 1) * columns + j), columns - j)
            total = cast(even + odd, totals)
            if accumulate or top:
                total += load_like(total, totals + j, columns - j)
            store(totals + j, total, columns - j)


@footprint(column_sums)
def _(delta: Pointer, totals: Pointer, rows: Index, columns: int, accumulate: Index) -> Accesses:
    yield reads(delta, rows * columns)
    yield writes(totals, columns, adding=accumulate)


@kernel
def sum_parts(shares: Pointer, stride: int, parts: int, total: Pointer, count: int) -> None:
    """total[i] = Σₚ shares[p·stride + i], always in the same order."""
    for i in range(0, count, lanes(shares)):
        value = load(shares + i, count - i)
        for part in range(1, parts):
            value += load(shares + (part * stride + i), count - i)
        store(total + i, value, count - i)


@footprint(sum_parts)
def _(shares: Pointer, stride: int, parts: Index, total: Pointer, count: Index) -> Accesses:
    yield reads(shares, Along(parts, stride), count)
    yield writes(total, count)


@kernel
def plane_sums(delta: Pointer, totals: Pointer, first: int, count: int, channels: int, plane: int) -> None:
    """totals[c] = Σₙᵢ δ[n, c, i], over `count` planes (n, c) from `first` on. totals is float64."""
    line, channel = one_line(delta), first % channels
    fill_zeros(totals, channels)
    for row in range(first, first + count):
        for left in range(0, plane, 2 * BLOCK_ROWS * line.width):
            values, size = delta + (row * plane + left), min(2 * BLOCK_ROWS * line.width, plane - left)
            even = odd = zeros(line, delta)
            for i in range(0, size, 2 * line.width):
                even += load_like(even, values + i, size - i)
                odd += load_like(odd, values + (i + line.width), size - i - line.width)
                do_not_unroll()
            totals[channel] += lane_sum(even + odd)
        channel = channel + 1 if channel + 1 < channels else 0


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
def parallel_channel_sums(job: Job, totals: Pointer, delta: Pointer, out: Pointer, terms: Terms) -> None:
    """out[c] = Σₙᵢ δ[n, c, i], on all cores. `totals` is room for each part's sums in float64."""
    for part in prange(job.first, job.stop):
        part_sums(delta, totals + np.int64(part) * terms.stride, terms, np.int64(part), job.parts)
    if is_last(job):
        sum_parts(totals, terms.stride, job.parts, out, terms.channels)
