"""What a bug report needs."""

import platform
from importlib import metadata

from threadpoolctl import threadpool_info

from fastbp.runtime import cache, threads
from fastbp.simd import cpu

VERSION = "0.2.0"


def show_config() -> None:
    """Prints the versions, the CPU path and its 16-bit products, the threads, other libraries' pools and the cache."""
    libraries = ", ".join(f"{name} {metadata.version(name)}" for name in ("numba", "llvmlite", "numpy", "safetensors"))
    pools = [
        f"{pool['internal_api']} ({pool['num_threads']} threads)"
        for pool in threadpool_info()
        if pool["user_api"] != "fastbp"
    ]
    facts = {
        "fastbp": VERSION,
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "libraries": libraries,
        "CPU path": f"{cpu.CPU.name} ({cpu.ARCHITECTURE}, {cpu.MODEL})",
        "mixed precision": cpu.PAIRS.instruction.removeprefix("llvm.x86.") or "gains nothing here, so runs as full",
        "threads": f"{threads.get_num_threads()}, on {len(threads.available_cpus())} available CPUs",
        "other pools": ", ".join(pools) or "none",
        "cache": cache.directory(),
    }
    for name, value in facts.items():
        print(f"{name + ':':18}{value}")
