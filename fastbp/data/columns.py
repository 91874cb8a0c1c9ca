"""Columns are read by position, so a table's names must be those that the network was trained on."""

from collections.abc import Mapping
from typing import Any

Names = list[str]
SHOWN = 5  # differences in an error


def column_names(value: Any) -> Names:
    """Those of a DataFrame, of a table like one, or of a list of a DataFrame's rows. An array has none."""
    if isinstance(value, list | tuple) and value and getattr(value[0], "ndim", 0) == 1 and hasattr(value[0], "iloc"):
        return list(map(str, value[0].index))
    attribute = "column_names" if hasattr(type(value), "column_names") else "columns"  # Arrow's columns are data
    return list(map(str, getattr(value, attribute))) if hasattr(type(value), attribute) else []


def check_columns(known: Mapping[str, Names], role: str, given: Names | None) -> None:
    """`role` is "x" or "y", or a member of either, such as "x[0]"."""
    expected = known.get(role)
    if not given or not expected or given == expected:
        return
    missing, extra = _without(expected, given), _without(given, expected)
    if not missing and not extra:
        moved = [
            f"{found!r} in place of {name!r}" for found, name in zip(given, expected, strict=False) if found != name
        ]
        problem = f"are not in the order of training: {_listed(moved)}"
    elif _are_numbers(given) or _are_numbers(expected) or len(given) == len(expected) == 1:
        return  # labels that say nothing about the order
    else:
        differences = [f"{name!r} is missing" for name in missing] + [f"{name!r} is new" for name in extra]
        problem = f"are not those of training: {_listed(differences)}"
    raise ValueError(
        f"the columns of {role} {problem}. Select and order them as in net.columns[{role!r}], "
        "or call net.columns.clear() to go on with other columns"
    )


def _without(names: Names, others: Names) -> list[str]:
    excluded = set(others)
    return [name for name in names if name not in excluded]


def _are_numbers(names: Names) -> bool:
    return all(map(str.isdecimal, names))


def _listed(items: list[str]) -> str:
    return ", ".join(items[:SHOWN]) + (f" and {len(items) - SHOWN} more" if len(items) > SHOWN else "")


def checked_names(saved: Any) -> dict[str, Names]:
    """The names in a file or a pickle."""
    if not isinstance(saved, dict) or not all(isinstance(names, list) for names in saved.values()):
        raise ValueError("the network's columns are damaged")
    return {role: list(map(str, names)) for role, names in saved.items()}
