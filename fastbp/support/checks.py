"""Checks on the numbers that users pass as settings."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

MAX_SIZE = 2**24  # of an axis, a window, a stride or a padding; float32 counts exactly up to here
PRECISIONS = ("exact", "full", "mixed")


def whole_number(value: Any, name: str, least: int = 1, most: float = MAX_SIZE) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {bounds}, got {value!r}")
    return int(value)


def real_number(value: Any, name: str, least: float = -math.inf, most: float = math.inf, strict: str = "") -> float:
    """`strict` names a bound that is itself excluded: "least" or "most"."""
    number = float(value) if isinstance(value, numbers.Real) and abs(cast(float, value)) < 1e308 else math.nan
    if not least <= number <= most or number == {"least": least, "most": most}.get(strict):
        opening, closing = "(" if strict == "least" else "[", ")" if strict == "most" else "]"
        raise ValueError(f"{name} must be a finite number in {opening}{least}, {most}{closing}, got {value!r}")
    return number


def per_axis(value: Any, name: str, axes: int, least: int = 1) -> tuple[int, ...]:
    """One whole number for each axis, from one for all or one each."""
    values = value if isinstance(value, tuple | list) else [value] * axes
    if len(values) != axes:
        raise ValueError(f"{name} must be one number, or one for each of {axes} axes, got {value!r}")
    return tuple(whole_number(size, name, least) for size in values)


def sample_shape(value: Any, name: str) -> tuple[Any, ...]:
    """None is a size that may change."""
    sizes = value if isinstance(value, tuple | list) else [value]
    if len(sizes) > 8 or value is None:
        raise ValueError(f"{name} must have from 0 to 8 axes, got {value!r}")
    return tuple(None if size is None else whole_number(size, name) for size in sizes)


def flag(value: Any, name: str) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def is_bool(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def strict_flag(value: Any, name: str) -> bool:
    """Refuses 0 and 1 too, for a setting where a size might be given by mistake."""
    if not is_bool(value):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_of(value: Any, name: str, choices: Iterable[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def precision_name(value: Any) -> str:
    return one_of(value, "precision", PRECISIONS)


def real_numbers(value: Any, name: str, least: float = -math.inf) -> float | tuple[float, ...]:
    """One number, or one for each channel or class."""
    if isinstance(value, numbers.Real):
        return real_number(value, name, least)
    array = np.asarray(value, object)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a number or a list of numbers, got {value!r}")
    return tuple(real_number(number, name, least) for number in array)


def per_channel(value: float | Sequence[float], name: str, channels: int) -> np.ndarray:
    if np.ndim(value) and np.size(value) != channels:
        raise ValueError(f"expected {channels} numbers in {name}, one for each of the last axis, got {np.size(value)}")
    return np.broadcast_to(np.asarray(value, np.float64), channels)


def float_type(dtype: Any) -> np.dtype:
    if dtype not in (np.float32, np.float64, float, "float32", "float64", "f4", "f8"):
        raise ValueError(f"dtype must be float32 or float64, got {dtype!r}")
    return np.dtype(dtype)


def array_name(value: Any) -> str:
    """Names that start with a digit are positions, and a slash sets apart what a file holds beside the network."""
    if not isinstance(value, str) or not value or value[0].isdigit() or "/" in value or not all(value.split(".")):
        raise ValueError(f"a name must be text that starts with no digit or dot and holds no slash, got {value!r}")
    return value
