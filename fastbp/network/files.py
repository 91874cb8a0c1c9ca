"""The file format: one safetensors file, whose metadata holds the format's version, a description and a checksum."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import safetensors

from fastbp.network.arrays import checked_arrays
from fastbp.support.atomic_file import writing_atomically
from fastbp.support.pickles import FORMAT_VERSION, VERSION_KEY, check_version

MAX_DESCRIPTION = 2**23  # characters
TYPE_NAMES = {np.dtype("<f4"): "F32", np.dtype("<f8"): "F64"}


def write(path: str | os.PathLike[str], description: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    # The description announces the checksum, so that damage to the checksum's key cannot pass for a file without one.
    text = json.dumps({**description, "has_checksum": True})
    if len(text) > MAX_DESCRIPTION:
        raise ValueError(f"the description takes {len(text):,} characters, over the limit of {MAX_DESCRIPTION:,}")
    checksum = _checksum(text, arrays, arrays.__getitem__)
    metadata = {VERSION_KEY: str(FORMAT_VERSION), "fastbp": text, "fastbp_checksum": checksum}
    # The library's writers either copy every array or report a full disk as an error of their own.
    with writing_atomically(path) as file:
        file.write(_header(metadata, arrays))
        for array in arrays.values():
            file.write(array.ravel().data)


def _header(metadata: dict[str, str], arrays: dict[str, np.ndarray]) -> bytes:
    """What comes before the arrays' bytes in a safetensors file: a table in JSON, after its length."""
    table: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for key, array in arrays.items():
        stop = start + array.nbytes
        table[key] = {"dtype": TYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": (start, stop)}
        start = stop
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # aligns the arrays
    return len(text).to_bytes(8, "little") + text


def _checksum(text: str, keys: Iterable[str], array_of: Callable[[str], np.ndarray]) -> str:
    """The CRC-32 of the description and of each array's key, type, shape and bytes. It holds one array at a time."""
    crc = zlib.crc32(text.encode())
    for key in sorted(keys):
        array = array_of(key)
        crc = zlib.crc32(json.dumps([key, TYPE_NAMES[array.dtype], array.shape]).encode(), crc)
        crc = zlib.crc32(array.ravel().data, crc)
    return f"{crc:08x}"


def _read_array(file: Any, key: str) -> np.ndarray:
    if (kind := file.get_slice(key).get_dtype()) not in TYPE_NAMES.values():
        raise ValueError(f"{key} has type {kind}, not F32 or F64")
    return file.get_tensor(key)


def _checked_description(file: Any, text: str, checksum: str | None) -> Any:
    """The description, if the whole file is as it was written. The first files have no checksum to tell."""
    if checksum is not None and checksum != _checksum(text, file.keys(), partial(_read_array, file)):
        raise ValueError("it is damaged: its content does not match its checksum")
    description = json.loads(text)
    if checksum is None and isinstance(description, dict) and "has_checksum" in description:
        raise ValueError("it is damaged: its checksum is missing")
    return description


@dataclass(frozen=True)
class Record:
    """What a file or a pickle holds: a description, and arrays that are read when they are asked for."""

    description: Any
    keys: Iterable[str]
    read_array: Callable[[str], np.ndarray]

    @staticmethod
    def of(description: Any, arrays: Mapping[str, np.ndarray]) -> Record:
        return Record(description, arrays, arrays.__getitem__)

    def section(self, name: str, **kinds: Any) -> dict[str, Any]:
        """One part of the description, which must have entries of these types."""
        section = self.description.get(name) if isinstance(self.description, dict) else None
        if not isinstance(section, dict):
            raise ValueError(f"it holds no {name}")
        for key, kind in kinds.items():
            if not isinstance(section.get(key), kind):
                raise ValueError(f"the {name}'s {key} is missing or damaged")
        return section

    def group(self, group: str) -> dict[str, np.ndarray]:
        """The arrays saved as "group/name"; the network's own have no group."""
        prefix = group and f"{group}/"
        pattern = re.escape(prefix) or r"[^/.]*(\.|$)"  # after its layer's name, an array's may have a slash
        return {key.removeprefix(prefix): self.read_array(key) for key in self.keys if re.match(pattern, key)}

    def arrays(self, group: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        """A group that must have exactly these."""
        return checked_arrays(self.group(group), shapes, "its content")


@contextmanager
def read(path: str | os.PathLike[str]) -> Iterator[Record]:
    """Opens a file. A ValueError from inside the block gets the file's name."""
    try:
        with open(path, "rb"), safetensors.safe_open(path, "np") as file:  # open raises the usual OSErrors
            metadata = file.metadata() or {}
            version, text = metadata.get(VERSION_KEY, ""), metadata.get("fastbp", "")
            if not version.isdecimal():
                raise ValueError("it is a safetensors file, but fastbp did not write it")
            check_version(int(version))
            if len(text) > MAX_DESCRIPTION:
                raise ValueError(f"its description is over the limit of {MAX_DESCRIPTION:,} characters")
            description = _checked_description(file, text, metadata.get("fastbp_checksum"))
            yield Record(description, file.keys(), partial(_read_array, file))
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is damaged, truncated or not a safetensors file ({error})") from None
    except RecursionError:
        raise ValueError(f"cannot load {path}: its description is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
