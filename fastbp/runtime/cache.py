"""Compiled kernels on disk. A cache that is damaged, stale, shared or read-only costs time and nothing else.

Numba's own cache misses edits to callees and lets racing processes mix up signatures. Here a kernel is one file,
named by everything that its code depends on, written atomically and checked before use.
"""

import contextlib
import hashlib
import marshal
import sys
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.misc.appdirs import user_cache_dir

from fastbp.atomic_file import write_atomically
from fastbp.simd import cpu

COMPILED_PACKAGES = ("simd", "runtime", "kernels")


@cache
def directory() -> Path:
    """The folder for these sources, this compiler and this CPU."""
    package = Path(__file__).parent.parent
    sources = [path.read_bytes() for name in COMPILED_PACKAGES for path in sorted((package / name).glob("*.py"))]
    tools = sys.version, numba.__version__, llvmlite.__version__, numba.config.OPT, numba.config.BOUNDSCHECK
    target = cpu.ARCHITECTURE, cpu.MODEL, cpu.FEATURES, cpu.CPU
    digest = hashlib.sha256(repr((tools, target)).encode() + b"".join(sources)).hexdigest()
    return Path(numba.config.CACHE_DIR or user_cache_dir("numba", appauthor=False), f"fastbp-{digest[:20]}")


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(f"{directory().name}/{name}".encode() + payload).digest()


def load(name: str) -> Any:
    """What was saved under this name, or None."""
    try:
        content = (directory() / name).read_bytes()
    except OSError:
        return None
    checksum, payload = content[:32], content[32:]
    return marshal.loads(payload) if checksum == _checksum(name, payload) else None


def save(name: str, value: Any) -> None:
    payload = marshal.dumps(value)
    with contextlib.suppress(OSError):
        directory().mkdir(parents=True, exist_ok=True)
        write_atomically(directory() / name, _checksum(name, payload) + payload)
