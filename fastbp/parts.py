"""Layers, losses, optimizers and schedules as plain data, which is how files hold them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np


class Part:
    """A dataclass of settings. Those that fastbp exports are saved by their settings, all else by name."""

    built_in: ClassVar[dict[str, type["Part"]]] = {}
    saved_by_name: ClassVar[bool] = False
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        is_ours = cls.__module__.startswith(("fastbp.layers.", "fastbp.training."))
        if is_ours and not cls.saved_by_name and not cls.__name__.startswith("_"):
            Part.built_in[cls.__name__] = cls

    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Part":
        if not dataclasses.is_dataclass(cls):
            raise TypeError("it is only a base class")
        return cls(**settings)

    def _settle(self, **settings: Any) -> None:
        """Replaces settings with their checked forms, even in a frozen dataclass."""
        vars(self).update(settings)


def name_of(part: Any) -> str:
    return getattr(part, "name", None) or getattr(part, "__name__", type(part).__name__)


def describe(value: Any) -> Any:
    """A part, or a setting of one, as what JSON can hold."""
    if isinstance(value, tuple | list):
        return [describe(member) for member in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if Part.built_in.get(type(value).__name__) is type(value):
        return {"type": type(value).__name__, "settings": {key: describe(v) for key, v in value.settings().items()}}
    return {"custom": name_of(value)}


def rebuild(description: Any, custom: Mapping[str, Any]) -> Any:
    """The inverse of `describe`. It runs no code but fastbp's own constructors, which check their settings."""
    if isinstance(description, list):
        return tuple(rebuild(member, custom) for member in description)
    match description:
        case {"custom": str(name)}:
            if name not in custom:
                raise ValueError(f"it holds a part of your own, {name!r}: pass custom={{{name!r}: ...}}")
            return custom[name]
        case {"type": str(name), "settings": dict(settings)} if name in Part.built_in:
            values = {key: rebuild(value, custom) for key, value in settings.items()}
            try:
                return Part.built_in[name].from_settings(values)
            except TypeError as error:
                raise ValueError(f"the settings of {name} are wrong: {error}") from None
        case dict():
            raise ValueError(f"it holds a part that this version does not know: {str(description)[:80]}")
    return description
