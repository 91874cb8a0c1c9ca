"""Finds C functions in a loaded Linux library, also those that it does not export."""

import ctypes
from functools import cache

import numpy as np
from llvmlite.binding import ObjectFileRef

from fastbp.runtime.waiting import c_address

ELF_SYMBOL = np.dtype([("name", "u4"), ("kind", "u2"), ("section", "u2"), ("offset", "u8"), ("size", "u8")])
HIDDEN_FUNCTION, EXPORTED_FUNCTION = 0x02, 0x12


@cache
def function_address(path: str, name: str) -> int | None:
    """None if the library has no such function, or its file no longer tells where that is."""
    library = ctypes.CDLL(path)
    if hasattr(library, name):
        return c_address(library[name])
    try:
        functions = _functions_in_file(path)
    except OSError, KeyError:  # it has been deleted, or stripped
        return None
    exported = [each for each, (_, kind) in functions.items() if kind == EXPORTED_FUNCTION and hasattr(library, each)]
    # Exported functions tell where the file was loaded. They disagree if it has since been replaced.
    starts = {c_address(library[each]) - functions[each][0] for each in exported}
    return starts.pop() + functions[name][0] if len(starts) == 1 and name in functions else None


def _functions_in_file(path: str) -> dict[str, tuple[int, int]]:
    """The offset and the kind of each, from the symbol table."""
    file = ObjectFileRef.from_path(path)
    tables = {each.name(): each.data() for each in file.sections() if each.name() in (b".symtab", b".strtab")}
    symbols, names = np.frombuffer(tables[b".symtab"], ELF_SYMBOL), tables[b".strtab"]
    defined = symbols[np.isin(symbols["kind"], (HIDDEN_FUNCTION, EXPORTED_FUNCTION)) & (symbols["section"] > 0)]
    return {
        names[start : names.index(0, start)].decode(): (offset, kind)
        for start, offset, kind in defined[["name", "offset", "kind"]].tolist()
    }
