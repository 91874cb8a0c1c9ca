"""φ, the im2row gather, and its adjoint, the col2im scatter-add."""

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from fastbp.kernels.copying import copy, fill_zeros
from fastbp.runtime.compiler import OPTIONS, kernel
from fastbp.runtime.footprints import HOLE, Accesses, Along, footprint, reads, writes
from fastbp.runtime.jobs import Job, share
from fastbp.simd.bridge import Index, Pointer
from fastbp.simd.memory import lanes, load, prefetch, store
from fastbp.simd.system import do_not_unroll


class Axis(NamedTuple):
    """Output o at kernel offset k reads input o·stride + k·dilation − before, or padding if that is outside."""

    size: int
    out: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def reach(self) -> int:
        """How much of the padded axis the windows cover."""
        return (self.out - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """The padding that the last window needs; negative if it leaves inputs uncovered."""
        return self.reach - self.before - self.size

    @property
    def is_padded(self) -> bool:
        return self.before != 0 or self.after > 0


class Window(NamedTuple):
    """A kernel that slides over images of (y.size, x.size, channels)."""

    y: Axis
    x: Axis
    channels: int


def lines_under(y: Axis, first: Index, count: Index, line_size: int) -> tuple[Along, int]:
    """For a footprint: the image lines that these lines (n, oy) of windows cover."""

    def offsets(lines: np.ndarray) -> np.ndarray:
        sample, oy = np.divmod(lines[:, None], y.out)
        iy = oy * y.stride + np.arange(y.kernel) * y.dilation - y.before
        return np.where((iy >= 0) & (iy < y.size), (sample * y.size + iy) * line_size, HOLE)

    return Along(count, offsets, first), line_size


def lines_over(y: Axis, first: Index, count: Index, line_size: int) -> tuple[Along, int]:
    """For a footprint: the lines of windows that cover these image lines (n, y)."""

    def offsets(lines: np.ndarray) -> np.ndarray:
        sample, iy = np.divmod(lines[:, None], y.size)
        oy, remainder = np.divmod(iy + y.before - np.arange(y.kernel) * y.dilation, y.stride)
        return np.where((remainder == 0) & (oy >= 0) & (oy < y.out), (sample * y.out + oy) * line_size, HOLE)

    return Along(count, offsets, first), line_size


@kernel
def im2row(images: Pointer, rows: Pointer, window: Window, first: int, count: int) -> None:
    """rows[(n, oy, ox), (ky, kx, c)] = images[n, y(oy, ky), x(ox, kx), c], and 0 in the padding.

    It writes `count` lines (n, oy) of output positions, from line `first` on.
    """
    y, x, channels = window
    # With channels last, an undilated kernel row is one contiguous run of the image.
    runs, run = (1, x.kernel * channels) if x.dilation == 1 else (x.kernel, channels)
    line_size, row_size = x.size * channels, y.kernel * runs * run
    sample, oy = first // y.out, first % y.out
    for line in range(first, first + count):
        ahead = rows + (line + 1) * x.out * row_size  # the next line, in order: runs are too short to be foreseen
        for ky in range(y.kernel):
            iy = oy * y.stride + ky * y.dilation - y.before
            source, limit = images + (sample * y.size + iy) * line_size, line_size if 0 <= iy < y.size else 0
            for r in range(runs):
                target = rows + (line * x.out * row_size + (ky * runs + r) * run)
                start = (r * x.dilation - x.before) * channels
                for _ in range(x.out):
                    if start >= 0 and start + run <= limit:
                        for i in range(0, run, lanes(rows)):
                            prefetch(ahead + i)
                            store(target + i, load(source + (start + i), run - i), run - i)
                            do_not_unroll()
                    else:
                        low = min(max(-start, 0), run)
                        high = max(min(limit - start, run), low)
                        fill_zeros(target, low)
                        copy(source + (start + low), target + low, high - low)
                        fill_zeros(target + high, run - high)
                    target, ahead = target + row_size, ahead + run
                    start += x.stride * channels
        sample, oy = (sample, oy + 1) if oy + 1 < y.out else (sample + 1, 0)


@footprint(im2row)
def _(images: Pointer, rows: Pointer, window: Window, first: Index, count: Index) -> Accesses:
    y, x, channels = window
    yield reads(images, *lines_under(y, first, count, x.size * channels))
    line_size = x.out * y.kernel * x.kernel * channels
    yield writes(rows, Along(count, line_size, first), line_size)


@kernel
def readers(axis: Axis, position: int) -> tuple[int, int, int, int, int]:
    """The (output, kernel offset) pairs that read one input: how many, the first, and the step to the next."""
    count = first_out = first_k = out_step = k_step = 0
    reach = position + axis.before
    out = min(axis.out - 1, reach // axis.stride)
    while out >= 0 and reach - out * axis.stride < axis.kernel * axis.dilation:
        k = reach - out * axis.stride
        if axis.dilation == 1 or k % axis.dilation == 0:
            k = k if axis.dilation == 1 else k // axis.dilation
            if count == 0:
                first_out, first_k = out, k
            elif count == 1:
                out_step, k_step = out - first_out, k - first_k
            count += 1
        out -= 1
    return count, first_out, first_k, out_step, k_step


@kernel
def col2im(rows: Pointer, images: Pointer, window: Window, first: int, count: int) -> None:
    """images[n, y(oy, ky), x(ox, kx), c] = Σ rows[(n, oy, ox), (ky, kx, c)]: the adjoint of `im2row`.

    It writes `count` image lines (n, y), from line `first` on. Each line gathers all that is added to it, so
    threads that take different lines never race.
    """
    y, x, channels = window
    runs, run = (1, x.kernel * channels) if x.dilation == 1 else (x.kernel, channels)
    line_size, row_size = x.size * channels, y.kernel * runs * run
    sample, iy = first // y.size, first % y.size
    for line in range(first, first + count):
        target = images + line * line_size
        fill_zeros(target, line_size)
        terms, oy, ky, oy_step, ky_step = readers(y, iy)
        step = oy_step * x.out * row_size + ky_step * runs * run
        # As in `im2row`. With a stride, the image lines that share a line of rows each fetch a piece of the next.
        ahead = rows + ((sample * y.out + oy + 1) * row_size + row_size * ky // y.stride) * x.out
        for r in range(runs if terms else 0):
            source = rows + ((sample * y.out + oy) * x.out * row_size + (ky * runs + r) * run)
            start = (r * x.dilation - x.before) * channels
            for _ in range(x.out):
                high = min(line_size - start, run)
                for i in range(max(-start, 0), high, lanes(rows)):
                    total = load(source + i, high - i)
                    prefetch(ahead)
                    ahead += lanes(rows)
                    for term in range(1, terms):
                        prefetch(ahead)
                        ahead += lanes(rows)
                        total += load(source + (term * step + i), high - i)
                        do_not_unroll()
                    store(target + (start + i), total + load(target + (start + i), high - i), high - i)
                source += row_size
                start += x.stride * channels
        sample, iy = (sample, iy + 1) if iy + 1 < y.size else (sample + 1, 0)


@footprint(col2im)
def _(rows: Pointer, images: Pointer, window: Window, first: Index, count: Index) -> Accesses:
    y, x, channels = window
    yield reads(rows, *lines_over(y, first, count, x.out * y.kernel * x.kernel * channels))
    yield writes(images, Along(count, x.size * channels, first), x.size * channels)


@kernel
def col2im_planes(rows: Pointer, images: Pointer, window: Window, first: int, count: int) -> None:
    """As `col2im`, with channels first: images[n, c, y, x] = Σ rows[(n, oy, ox), (c, ky, kx)].

    It goes number by number, which for a few channels is faster than moving them last and back.
    """
    y, x, channels = window
    row_size = channels * y.kernel * x.kernel
    for line in range(first, first + count):
        sample, iy = line // y.size, line % y.size
        terms, oy, ky, oy_step, ky_step = readers(y, iy)
        start = (sample * y.out + oy) * x.out * row_size + ky * x.kernel
        step = oy_step * x.out * row_size + ky_step * x.kernel
        for c in range(channels):
            fill_zeros(images + ((sample * channels + c) * y.size + iy) * x.size, x.size)
        for kx in range(x.kernel if terms else 0):
            shift = kx * x.dilation - x.before
            low, high = max(0, -(shift // x.stride)), min(x.out, (x.size - 1 - shift) // x.stride + 1)
            for c in range(channels):
                source = rows + (start + low * row_size + c * y.kernel * x.kernel + kx)
                target = images + (((sample * channels + c) * y.size + iy) * x.size + low * x.stride + shift)
                for i in range(high - low):
                    total = source[i * row_size]
                    for term in range(1, terms):
                        total += source[term * step + i * row_size]
                        do_not_unroll()
                    target[i * x.stride] += total


@njit(parallel=True, nogil=True, **OPTIONS)
def parallel_im2row(job: Job, images: Pointer, rows: Pointer, y: Axis, x: Axis, channels: int, lines: int) -> None:
    """`im2row` on all cores, for `lines` = N·OH. The window comes in pieces, as prange takes no nested tuple."""
    for part in prange(job.first, job.stop):
        first, count = share(lines, np.int64(part), job.parts)
        im2row(images, rows, Window(y, x, channels), first, count)


@njit(parallel=True, nogil=True, **OPTIONS)
def parallel_col2im(
    job: Job, rows: Pointer, images: Pointer, y: Axis, x: Axis, channels: int, lines: int, channels_first: int
) -> None:
    """`col2im` or `col2im_planes` on all cores, for `lines` = N·H."""
    for part in prange(job.first, job.stop):
        first, count = share(lines, np.int64(part), job.parts)
        if channels_first:
            col2im_planes(rows, images, Window(y, x, channels), first, count)
        else:
            col2im(rows, images, Window(y, x, channels), first, count)
