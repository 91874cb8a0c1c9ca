"""The filters' gradient of a convolution that a max-pool follows.

Only the winners of the pool have a δ, so each filter adds up just the patches that won for it. Different filters have
different winners, so the vectors run along a patch's lines.
"""

from typing import NamedTuple

from fastbp.kernels.copying import fill_zeros
from fastbp.kernels.matmul import plus_tile
from fastbp.kernels.pooling import Pooled
from fastbp.kernels.skipping import plus_multiple
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.functions import lane_sum
from fastbp.simd.memory import lanes, load, load_tile, splat, store_tile, strided, zeros
from fastbp.simd.system import finish_first
from fastbp.simd.values import TileShape

BLOCK = 256  # windows that are summed in registers


class Patches(NamedTuple):
    """patch[n, q, ky, j] = images[n·size + starts[q] + ky·line + j], for all `positions` q, of (height, width)."""

    images: Pointer
    size: int
    starts: Pointer
    positions: int
    line: int
    height: int
    width: int


class Pool(NamedTuple):
    """In window p of the pool, the patch of winner w starts at corners[p] + shifts[w]."""

    corners: Pointer
    shifts: Pointer
    windows: int
    filters: int


@kernel
def is_finite(numbers: Pointer, count: int) -> bool:
    spoiled = splat(0, numbers)
    for i in range(0, count, lanes(numbers)):
        spoiled += load(numbers + i, count - i) * 0
    return lane_sum(spoiled) == 0


@kernel
def pooled_gradient(
    shape: TileShape, x: Patches, delta: Pooled, pool: Pool, out: Pointer, samples: int, resumed: int
) -> None:
    """out[f, ky, j] = Σₙₚ δ[n, p, f]·patch[n, the winner of (n, p, f), ky, j], or that added to it.

    The images must be readable a tile past their end.
    """
    if not resumed:
        fill_zeros(out, pool.filters * x.height * x.width)
    for n in range(samples):
        image = x.images + n * x.size
        losers = 0 if is_finite(image, x.size) else x.positions  # for 0 × ∞ is NaN, and must show
        for first in range(0, pool.windows, BLOCK):
            for f in range(pool.filters):
                for top in range(0, x.height, shape.rows):
                    lines = strided(shape, x.line, x.height - top)
                    targets = strided(shape, x.width, x.height - top)
                    for left in range(0, x.width, shape.width):
                        source, at = image + (top * x.line + left), (n * pool.windows + first) * pool.filters + f
                        sums = zeros(shape, out)
                        for p in range(first, min(first + BLOCK, pool.windows)):
                            start = source + (pool.corners[p] + pool.shifts[delta.winners[at]])
                            sums = plus_multiple(sums, delta.values[at], load_tile(shape, start, lines))
                            at += pool.filters
                            finish_first(sums)
                        for q in range(losers if first == 0 else 0):
                            sums = plus_multiple(sums, 0.0, load_tile(shape, source + x.starts[q], lines))
                            finish_first(sums)
                        target = out + ((f * x.height + top) * x.width + left)
                        store_tile(target, targets, plus_tile(sums, target, targets, x.width - left), x.width - left)


@footprint(pooled_gradient)
def _(
    shape: TileShape, x: Patches, delta: Pooled, pool: Pool, out: Pointer, samples: Index, resumed: Index
) -> Accesses:
    yield reads(x.images, samples * x.size)
    yield from (reads(each, samples * pool.windows * pool.filters) for each in delta)
    yield writes(out, pool.filters * x.height * x.width, adding=resumed)
