"""Compiles a kernel for the types of its arguments into a C function, `void entry(int64 *words)`.

With one calling convention for all, the runner can call any kernel by its address, so a new network compiles
nothing that an earlier one used. An argument is a pointer, an integer or a float (one word each), None or a
`Static` (no word), or a tuple of those.
"""

import ctypes
import hashlib
import importlib
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite.binding import ffi
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import templates
from numba.extending import lower_builtin
from numba.np.numpy_support import from_dtype

from fastbp.runtime import cache as disk
from fastbp.runtime import public_way
from fastbp.runtime.symbols import Affine, Reference
from fastbp.simd.bridge import Pointer, PointerType, StaticType
from fastbp.simd.values import Static

NEWEST_KNOWN_NUMBA = 0, 68

# Kernels own no arrays and raise nothing, so they need neither reference counts nor Python wrappers.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# A child forked while another thread compiles, or frees one of LLVM's objects, would wait for these locks for ever.
# A fork takes them from last to first, as a compiling thread does. A newer llvmlite may keep its own elsewhere.
_locks = getattr(getattr(ffi.lib, "_lock", None), "_lock", None), global_compiler_lock
for _lock in filter(None, _locks) if hasattr(os, "register_at_fork") else ():
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _double(number: Pointer) -> None:
    number[0] *= 2


def _works(pipeline: Any) -> bool:
    """Whether a kernel comes through all its steps, and then computes."""
    kinds, number = (PointerType(types.int64),), ctypes.c_int64(21)
    pipeline.inlined(_double, kinds, OPTIONS)
    _, saved = pipeline.build(_double, kinds, OPTIONS, "fastbp_trial")
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(pipeline.load(saved, "fastbp_trial"))
    entry(ctypes.byref(ctypes.pointer(number)))
    return number.value == 42


@cache
@global_compiler_lock
def toolchain() -> Any:
    """The module that compiles: `pipeline`, unless that fails on a Numba newer than we know."""
    if numba.version_info.short <= NEWEST_KNOWN_NUMBA:
        return importlib.import_module("fastbp.runtime.pipeline")
    try:
        if _works(pipeline := importlib.import_module("fastbp.runtime.pipeline")):
            return pipeline
    except Exception:  # an interface that has changed may fail in any way
        pass
    print(f"fastbp: with Numba {numba.__version__}, kernels are compiled anew in each process", file=sys.stderr)
    return public_way


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a serial function for Numba. A plan can call it, and other kernels inline it."""
    inlined = cache(lambda kinds: toolchain().inlined(function, kinds, OPTIONS))

    class Typing(templates.AbstractTemplate):
        key = function

        def generic(self, kinds: tuple[types.Type, ...], keywords: Any) -> Any:
            return inlined(tuple(map(types.unliteral, kinds))).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        compiled = inlined(signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, arguments)

    templates.infer_global(function, types.Function(Typing))
    return function


def flatten(argument: Any, words: list[Any]) -> Any:
    """Appends an argument's numbers and pointers to `words`, and returns a hashable description of its type."""
    if argument is None or isinstance(argument, Static):
        return argument
    if isinstance(argument, (int, Affine, np.integer)):
        words.append(argument)
        return int
    if isinstance(argument, tuple):
        return (type(argument), *[flatten(member, words) for member in argument])
    words.append(argument)
    return argument.dtype.char if isinstance(argument, (Reference, np.ndarray)) else float


def _numba_type(description: Any) -> types.Type:
    if isinstance(description, tuple):
        return types.BaseTuple.from_types([_numba_type(member) for member in description[1:]], description[0])
    if isinstance(description, str):
        return PointerType(from_dtype(np.dtype(description)))
    if isinstance(description, Static):
        return StaticType(description)
    return {None: types.none, int: types.int64, float: types.float64}[description]


@cache
def _announce() -> None:
    print("fastbp: compiling kernels for this CPU; later runs will find them on disk", file=sys.stderr)


def numba_types(description: tuple[Any, ...]) -> tuple[types.Type, ...]:
    """Of arguments as `flatten` described them."""
    return tuple(map(_numba_type, description[1:]))


def _load_or_build(function: Any, description: tuple[Any, ...], parallel: bool) -> int:
    identity = repr((function.__module__, function.__qualname__, description, parallel))
    name = f"{function.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:20]}"
    if toolchain() is not public_way:
        if saved := disk.load(name):
            return toolchain().load(saved, name)
        _announce()
    plain, options = getattr(function, "py_func", function), {**OPTIONS, "parallel": parallel}
    address, saved = toolchain().build(plain, numba_types(description), options, name)
    if saved:
        disk.save(name, saved)
    return address


_addresses: dict[tuple[Any, ...], int] = {}


def kernels_loaded() -> int:
    """How many there are, once any that another thread is compiling is ready."""
    with global_compiler_lock:
        return len(_addresses)


def entry_address(function: Callable[..., None], description: tuple[Any, ...], parallel: bool = False) -> int:
    """Where a kernel's entry is, for arguments as `flatten` described them. Unless `parallel`, prange is range."""
    key = function, description, parallel
    if key not in _addresses:
        if numba.config.DISABLE_JIT:
            raise RuntimeError("fastbp's kernels are vector code that only runs compiled: unset NUMBA_DISABLE_JIT")
        with global_compiler_lock:
            if key not in _addresses:
                _addresses[key] = _load_or_build(function, description, parallel)
    return _addresses[key]
