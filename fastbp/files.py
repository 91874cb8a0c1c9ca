"""The file format: one safetensors file, whose metadata holds the format's version and a JSON description."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fastbp.atomic_file import write_atomically
from fastbp.model import checked_arrays

FORMAT_VERSION = 1
MAX_DESCRIPTION = 2**23  # characters


def write(path: str | os.PathLike[str], description: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    text = json.dumps(description)
    if len(text) > MAX_DESCRIPTION:
        raise ValueError(f"the description takes {len(text):,} characters, over the limit of {MAX_DESCRIPTION:,}")
    write_atomically(path, safetensors.numpy.save(arrays, {"fastbp_format": str(FORMAT_VERSION), "fastbp": text}))


@dataclass(frozen=True)
class Record:
    """An open file."""

    description: Any
    file: Any

    def section(self, name: str, **kinds: Any) -> dict[str, Any]:
        """One part of the description, which must have entries of these types."""
        section = self.description.get(name) if isinstance(self.description, dict) else None
        if not isinstance(section, dict):
            raise ValueError(f"it holds no {name}")
        for key, kind in kinds.items():
            if not isinstance(section.get(key), kind):
                raise ValueError(f"the {name}'s {key} is missing or damaged")
        return section

    def arrays(self, group: str, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        """The arrays saved as "group/name"; the network's own have no group."""
        keys = {key.rpartition("/")[2]: key for key in self.file.keys() if key.rpartition("/")[0] == group}  # noqa: SIM118
        for key in keys.values():
            if (kind := self.file.get_slice(key).get_dtype()) not in ("F32", "F64"):
                raise ValueError(f"{key} has type {kind}, not F32 or F64")
        return checked_arrays({name: self.file.get_tensor(key) for name, key in keys.items()}, shapes, "its content")


@contextmanager
def read(path: str | os.PathLike[str]) -> Iterator[Record]:
    """Opens a file. A ValueError from inside the block gets the file's name."""
    try:
        with open(path, "rb"), safetensors.safe_open(path, "np") as file:  # open raises the usual OSErrors
            metadata = file.metadata() or {}
            version, text = metadata.get("fastbp_format", ""), metadata.get("fastbp", "")
            if not version.isdecimal():
                raise ValueError("it is a safetensors file, but fastbp did not write it")
            if int(version) > FORMAT_VERSION:
                raise ValueError(f"it has format {version}, newer than this fastbp's {FORMAT_VERSION}: upgrade fastbp")
            if len(text) > MAX_DESCRIPTION:
                raise ValueError(f"its description is over the limit of {MAX_DESCRIPTION:,} characters")
            yield Record(json.loads(text), file)
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is truncated, or not a safetensors file ({error})") from None
    except RecursionError:
        raise ValueError(f"cannot load {path}: its description is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
