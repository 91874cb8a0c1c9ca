"""Compiles a kernel for the types of its arguments into a C function, `void entry(int64 *words)`.

With one calling convention for all, the runner can call any kernel by its address, so a new network compiles
nothing that an earlier one used. An argument is a pointer, an integer or a float (one word each), None or a
`Static` (no word), or a tuple of those.
"""

import gc
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite.binding import ffi, parse_assembly
from numba import types
from numba.core import codegen, compiler, config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin
from numba.np.numpy_support import from_dtype

from fastbp.runtime import cache as disk
from fastbp.runtime.symbols import Affine, Reference
from fastbp.simd.bridge import PointerType, StaticType, entry_module
from fastbp.simd.values import Static

# Kernels own no arrays and raise nothing, so they need neither reference counts nor Python wrappers.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# A child forked while another thread compiles, or frees one of LLVM's objects, would wait for these locks for ever.
for _lock in (ffi.lib._lock._lock, global_compiler_lock) if hasattr(os, "register_at_fork") else ():
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Library(codegen.JITCodeLibrary):
    """Numba would optimise a kernel three times. Once is enough for code that is vectorised and unrolled as written."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _InlinedLibrary(_Library):
    """Of a kernel that another calls. It is optimised, and becomes machine code, as a part of that one."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _lower(function: Any, kinds: tuple[types.Type, ...], library_class: type, parallel: bool = False) -> Any:
    """Numba's result for a function, whose library has no machine code yet."""
    flags, contexts = compiler.Flags(), (cpu_target.typing_context, cpu_target.target_context)
    cpu_target.options.parse_as_flags(flags, {**OPTIONS, "nopython": True, "forceinline": True, "parallel": parallel})
    flags.no_compile = True
    library = library_class(cpu_target.target_context.codegen(), function.__qualname__)
    library.enable_object_caching()
    return compiler.compile_extra(*contexts, function, kinds, None, flags, {}, library=library)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Marks a serial function for Numba. A plan can call it, and other kernels inline it."""
    inlined = cache(partial(_lower, function, library_class=_InlinedLibrary))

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
    if isinstance(argument, (int, Affine, np.integer)):
        words.append(argument)
        return int
    if isinstance(argument, tuple):
        return (type(argument), *[flatten(member, words) for member in argument])
    if argument is None or isinstance(argument, Static):
        return argument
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


def lowered(function: Any, description: tuple[Any, ...], parallel: bool) -> Any:
    """Its library is left open for the entry, so that LLVM goes over the code only once."""
    kinds = tuple(map(_numba_type, description[1:]))
    return _lower(function.py_func if isinstance(function, Dispatcher) else function, kinds, _Library, parallel)


@contextmanager
def _lighter_optimisation() -> Iterator[None]:
    """Kernels are vectorised and unrolled as written, so LLVM's attempts at either would only cost time."""
    usual = config.OPT, config.LOOP_VECTORIZE
    config.OPT, config.LOOP_VECTORIZE = type(config.OPT)(min(config.OPT, 2)), 0
    try:
        yield
    finally:
        config.OPT, config.LOOP_VECTORIZE = usual


@contextmanager
def _without_collections() -> Iterator[None]:
    """Numba makes so many objects that Python would search the whole heap for cycles again and again."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _compile(function: Any, description: tuple[Any, ...], parallel: bool, name: str) -> Any:
    _announce()
    with _lighter_optimisation(), _without_collections():
        compiled = lowered(function, description, parallel)
        compiled.library.add_ir_module(entry_module(name, compiled))
        title, kind, (machine_code, _) = compiled.library.serialize_using_object_code()
    # Numba also keeps the kernel's IR, for linking. That is slow to load, and only the entry's name is needed.
    outline = parse_assembly(f'define void @"{name}"() {{ ret void }}').as_bitcode()
    disk.save(name, (title, kind, (machine_code, outline)))
    return compiled.library


_addresses: dict[tuple[Any, ...], int] = {}


def kernels_loaded() -> int:
    """How many there are, once any that another thread is compiling is ready."""
    with global_compiler_lock:
        return len(_addresses)


def entry_address(function: Callable[..., None], description: tuple[Any, ...], parallel: bool = False) -> int:
    """Where a kernel's entry is, for arguments as `flatten` described them. Unless `parallel`, prange is range."""
    key = function, description, parallel
    if key not in _addresses:
        if config.DISABLE_JIT:
            raise RuntimeError("fastbp's kernels are vector code that only runs compiled: unset NUMBA_DISABLE_JIT")
        with global_compiler_lock:
            if key not in _addresses:
                identity = repr((function.__module__, function.__qualname__, description, parallel))
                name = f"{function.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:20]}"
                if saved := disk.load(name):
                    library = cpu_target.target_context.codegen().unserialize_library(saved)
                else:
                    library = _compile(function, description, parallel, name)
                _addresses[key] = library.get_pointer_to_function(name)
    return _addresses[key]
