"""The one table of vector widths, tile shapes and cache budgets."""

from dataclasses import dataclass

import numpy as np
from llvmlite import binding
from numba.core import codegen, config
from numpy.typing import DTypeLike

KIB = 1024


@dataclass(frozen=True)
class Cpu:
    name: str
    vector_bytes: int
    tiles: tuple[tuple[int, int], ...]  # the micro-kernel's (rows, vectors), fastest first
    depthwise_tiles: tuple[tuple[int, int], ...]  # likewise. Nine rows suit the gradient of 3×3 filters
    block_bytes: int  # what one operand may take of a core's own cache (L2)
    masked_stores: bool  # AVX2 has them too, but they cost AMD's cores 40 operations each

    def lanes(self, dtype: DTypeLike) -> int:
        return self.vector_bytes // np.dtype(dtype).itemsize


AVX512 = Cpu(
    "AVX-512",
    64,
    ((6, 4), (8, 3), (8, 2), (1, 4), (9, 1)),
    ((6, 4), (9, 3), (9, 2), (9, 1)),
    384 * KIB,
    masked_stores=True,
)
AVX2 = Cpu("AVX2", 32, ((6, 2), (4, 3), (1, 8), (9, 1)), ((6, 2), (9, 1)), 192 * KIB, masked_stores=False)
NEON = Cpu("NEON", 16, ((6, 4), (8, 2), (1, 8), (9, 1)), ((5, 4), (9, 2), (9, 1)), 192 * KIB, masked_stores=False)
GENERIC = Cpu("128-bit", 16, ((4, 3), (6, 2), (1, 8), (9, 1)), ((6, 2), (9, 1)), 192 * KIB, masked_stores=False)


@dataclass(frozen=True)
class Pairs:
    """How a CPU multiplies pairs of 16-bit integers, and its speed at that over float32's."""

    speed: float
    instruction: str = ""
    accumulates: bool = False


# By the width of the vectors and the feature that it takes, best first. Without VNNI, AVX-512 would gain nothing.
PAIRS_BY_FEATURE = {
    (64, "+avx512vnni"): Pairs(2.0, "llvm.x86.avx512.vpdpwssd.512", accumulates=True),
    (32, "+avxvnni"): Pairs(2.0, "llvm.x86.avx512.vpdpwssd.256", accumulates=True),
    (32, "+avx2"): Pairs(1.45, "llvm.x86.avx2.pmadd.wd"),
    (16, "x86_64"): Pairs(1.45, "llvm.x86.sse2.pmadd.wd"),
}

# Numba's target decides, not the host, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select a narrower path.
FEATURES: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
MODEL: str = config.CPU_NAME or binding.get_host_cpu_name()
ARCHITECTURE: str = binding.get_process_triple().split("-")[0]
IS_X86 = ARCHITECTURE == "x86_64"
IS_ARM = ARCHITECTURE in ("aarch64", "arm64")

_features = FEATURES.split(",")
CPU = AVX512 if "+avx512f" in _features else AVX2 if "+avx2" in _features else NEON if IS_ARM else GENERIC
_usable = [(CPU.vector_bytes, feature) for feature in (*_features, ARCHITECTURE)]
PAIRS = next((pairs for key, pairs in PAIRS_BY_FEATURE.items() if key in _usable), Pairs(1.0))
# How LLVM's assembly names a register that holds one vector. There is none where AVX2 runs the tiles of AVX-512.
VECTOR_REGISTER = "w" if IS_ARM else "v" if IS_X86 and not (CPU is AVX512 and "-avx512f" in _features) else ""
