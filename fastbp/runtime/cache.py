"""Compiled kernels on disk. A cache that is damaged, stale, shared or read-only costs time and nothing else.

Numba's own cache misses edits to callees and lets racing processes mix up signatures. Here a kernel is one file,
named by everything that its code depends on, written atomically and checked before use. It is machine
code, so each user has a private folder, and nothing that another could have written is loaded.
"""

import contextlib
import hashlib
import marshal
import os
import shutil
import stat
import sys
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.misc.appdirs import user_cache_dir

from fastbp.simd import cpu
from fastbp.support.atomic_file import writing_atomically

COMPILED_PACKAGES = ("simd", "runtime", "kernels")
USER = os.geteuid() if os.name == "posix" else None  # Windows keeps a user's cache private by other means


@cache
def directory() -> Path:
    """The folder for this user, these sources, this compiler and this CPU."""
    package = Path(__file__).parent.parent
    sources = [path.read_bytes() for name in COMPILED_PACKAGES for path in sorted((package / name).glob("*.py"))]
    tools = sys.version, numba.__version__, llvmlite.__version__, numba.config.OPT, numba.config.BOUNDSCHECK
    target = cpu.ARCHITECTURE, cpu.MODEL, cpu.FEATURES, cpu.CPU
    digest = hashlib.sha256(repr((USER, tools, target)).encode() + b"".join(sources)).hexdigest()
    return Path(numba.config.CACHE_DIR or user_cache_dir("numba", appauthor=False), f"fastbp-{digest[:20]}")


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(f"{directory().name}/{name}".encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    return USER is None or (status.st_uid == USER and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def load(name: str) -> Any:
    """What was saved under this name, or None."""
    try:
        if not _is_private(directory().lstat()):
            return None
        with (directory() / name).open("rb") as file:
            content = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, payload = content[:32], content[32:]
    return marshal.loads(payload) if checksum == _checksum(name, payload) else None


def _make_private_directory() -> None:
    directory().mkdir(0o700, parents=True, exist_ok=True)
    if not _is_private(directory().lstat()):
        shutil.rmtree(directory())  # new permissions would vouch for whatever others have put there
        directory().mkdir(0o700)


def save(name: str, value: Any) -> None:
    payload = marshal.dumps(value)
    path = directory() / name
    with contextlib.suppress(OSError):
        _make_private_directory()
        path.unlink(missing_ok=True)  # or the new file would get its permissions
        with writing_atomically(path, 0o600) as file:
            file.write(_checksum(name, payload) + payload)
