"""Compiles kernels by driving Numba's own pipeline, which is several times as fast as its public way, and cacheable.

That pipeline is no stable interface. `compiler.py` tries it before it trusts a Numba that it does not know.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite.binding import parse_assembly
from numba import types
from numba.core import codegen, compiler, config, typed_passes, untyped_passes
from numba.core.registry import cpu_target

from fastbp.simd.bridge import entry_module


class _Library(codegen.JITCodeLibrary):
    """Numba would optimise a kernel three times. Once is enough for code that is vectorised and unrolled as written."""

    entry_name = ""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:  # or the kernel would be kept beside its copy in the entry
            if self.entry_name and not function.is_declaration and function.name != self.entry_name:
                function.linkage = "internal"
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _InlinedLibrary(_Library):
    """Of a kernel that another calls. It is optimised, and becomes machine code, as a part of that one."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Compiler(compiler.Compiler):
    """Without the passes for closures, `with` and array expressions, none of which a serial kernel has."""

    IDLE_PASSES = (
        untyped_passes.WithLifting,
        untyped_passes.InlineClosureLikes,
        untyped_passes.InlineInlinables,
        typed_passes.InlineOverloads,
        typed_passes.NopythonRewrites,
    )

    def define_pipelines(self) -> list[Any]:
        (pipeline,) = super().define_pipelines()
        if not self.state.flags.auto_parallel.enabled:
            pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in self.IDLE_PASSES]
        return [pipeline]


def _lower(function: Any, kinds: tuple[types.Type, ...], options: dict[str, Any], library_class: type) -> Any:
    """Numba's result for a function, whose library has no machine code yet."""
    flags, contexts = compiler.Flags(), (cpu_target.typing_context, cpu_target.target_context)
    cpu_target.options.parse_as_flags(flags, {**options, "nopython": True, "forceinline": True})
    flags.no_compile = True
    library = library_class(cpu_target.target_context.codegen(), function.__qualname__)
    library.enable_object_caching()
    return compiler.compile_extra(
        *contexts, function, kinds, None, flags, {}, library=library, pipeline_class=_Compiler
    )


def inlined(function: Callable[..., Any], kinds: tuple[types.Type, ...], options: dict[str, Any]) -> Any:
    return _lower(function, kinds, options, _InlinedLibrary)


def lowered(function: Callable[..., Any], kinds: tuple[types.Type, ...], options: dict[str, Any]) -> Any:
    """Its library is left open for the entry, so that LLVM goes over the code only once."""
    return _lower(function, kinds, options, _Library)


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


def build(
    function: Callable[..., Any], kinds: tuple[types.Type, ...], options: dict[str, Any], name: str
) -> tuple[int, Any]:
    """The address of its entry, and what `load` takes."""
    with _lighter_optimisation(), _without_collections():
        compiled = lowered(function, kinds, options)
        compiled.library.entry_name = name
        compiled.library.add_ir_module(entry_module(name, compiled))
        title, kind, (machine_code, _) = compiled.library.serialize_using_object_code()
    # Numba also keeps the kernel's IR, for linking. That is slow to load, and only the entry's name is needed.
    outline = parse_assembly(f'define void @"{name}"() {{ ret void }}').as_bitcode()
    return compiled.library.get_pointer_to_function(name), (title, kind, (machine_code, outline))


def load(saved: Any, name: str) -> int:
    return cpu_target.target_context.codegen().unserialize_library(saved).get_pointer_to_function(name)
