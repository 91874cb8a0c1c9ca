"""Compiles kernels with `njit` and `cfunc` alone, for a Numba whose pipeline has changed. It can cache nothing."""

from collections.abc import Callable
from typing import Any

from numba import cfunc, njit, types
from numba.extending import intrinsic

from fastbp.simd.bridge import read_arguments

_alive: list[Any] = []  # for their code is called by its address


def inlined(function: Callable[..., Any], kinds: tuple[types.Type, ...], options: dict[str, Any]) -> Any:
    (compiled,) = njit([kinds], forceinline=True, **options)(function).overloads.values()
    return compiled


def build(
    function: Callable[..., Any], kinds: tuple[types.Type, ...], options: dict[str, Any], name: str
) -> tuple[int, Any]:
    """The address of its entry, and nothing to save."""
    compiled, arguments = njit([kinds], **options)(function), types.Tuple(kinds)

    @intrinsic
    def unpack(_: Any, words: types.Type) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return context.make_tuple(builder, arguments, read_arguments(builder, kinds, values[0]))

        return arguments(words), emit

    @cfunc(types.void(types.CPointer(types.int64)), error_model="numpy")
    def entry(words: Any) -> None:
        compiled(*unpack(words))

    _alive.append(entry)
    return entry.address, None
