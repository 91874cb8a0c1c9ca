"""The weighted resampling behind average pooling and upsampling."""

from typing import NamedTuple

from fastbp.runtime.compiler import kernel
from fastbp.simd.bridge import Pointer
from fastbp.simd.memory import load_like, store, zeros
from fastbp.simd.system import do_not_unroll
from fastbp.simd.values import Shape


class Mixing(NamedTuple):
    """A sparse (out, size) matrix along one axis: row o has weights[j] at sources[j], for j from starts[o]."""

    size: int
    out: int
    starts: Pointer
    sources: Pointer
    weights: Pointer


@kernel
def resample(
    shape: Shape, images: Pointer, out: Pointer, y: Mixing, x: Mixing, channels: int, first: int, count: int
) -> None:
    """out[n, oy, ox, c] = Σ Y[oy, iy]·X[ox, ix]·images[n, iy, ix, c], for `count` lines (n, oy) from `first` on."""
    for line in range(first, first + count):
        sample, oy = line // y.out, line % y.out
        for ox in range(x.out):
            for c in range(0, channels, shape.width):
                total = zeros(shape, out)
                for i in range(y.starts[oy], y.starts[oy + 1]):
                    source = images + ((sample * y.size + y.sources[i]) * x.size * channels + c)
                    across = zeros(shape, out)
                    for j in range(x.starts[ox], x.starts[ox + 1]):
                        across += load_like(total, source + x.sources[j] * channels, channels - c) * x.weights[j]
                        do_not_unroll()
                    total += across * y.weights[i]
                store(out + ((line * x.out + ox) * channels + c), total, channels - c)
