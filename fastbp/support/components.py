"""Components (layers, losses, optimizers and schedules) as plain data, which is how files hold them."""

import dataclasses
from collections.abc import Hashable, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, ClassVar

import numpy as np

from fastbp.support.pickles import Pickled


class Component(Pickled):
    """A dataclass of settings. Those that fastbp exports are saved by their settings, all else by name."""

    built_in: ClassVar[dict[str, type[Component]]] = {}
    saved_by_name: ClassVar[bool] = False
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        is_ours = cls.__module__.startswith(("fastbp.layers.", "fastbp.training."))
        if is_ours and not cls.saved_by_name and not cls.__name__.startswith("_"):
            Component.built_in[cls.__name__] = cls

    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def saved_settings(self, describer: Describer) -> dict[str, Any]:
        return {key: describer.plain(value) for key, value in self.settings().items()}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Component:
        if not dataclasses.is_dataclass(cls):
            raise TypeError("it is only a base class")
        return cls(**settings)

    @classmethod
    def from_saved(cls, settings: dict[str, Any], custom: Mapping[str, Any]) -> Component:
        return cls.from_settings({key: rebuild(value, custom) for key, value in settings.items()})

    def _settle(self, **settings: Any) -> None:
        """Replaces settings with their checked forms, even in a frozen dataclass."""
        vars(self).update(settings)


def name_of(component: Any) -> str:
    return getattr(component, "name", None) or getattr(component, "__name__", type(component).__name__)


def behaviour(value: Any, enclosing: tuple[int, ...] = ()) -> tuple[Any, ...]:
    """A key that two of a user's components share only if one can stand in for the other.

    Activations go by their compiled instructions, functions by their code and what they have captured, and whatever
    might hold state by its identity. `enclosing` has the identities of the values that this one was found in.
    """
    if id(value) in enclosing:
        return "recursion", enclosing.index(id(value))
    members: tuple[Any, ...]
    match value:
        case None | int() | float() | str() | bytes() | np.generic():
            return type(value), repr(value)
        case Component() if getattr(value, "derivative", None):
            return type(value), value.nonlinearity()  # type: ignore[attr-defined]
        case object(__dataclass_params__=options, __dict__=dict(attributes)) if options.frozen:
            members = tuple(attributes.items())
        case tuple():
            members = value
        case FunctionType():
            defaults = value.__defaults__, *(value.__kwdefaults__ or {}).items()
            members = value.__code__, id(value.__globals__), defaults, value.__closure__
        case CodeType():
            members = value.co_code, value.co_consts, value.co_names, value.co_varnames
        case CellType() if value != CellType():  # an empty cell's variable has no value yet
            members = (value.cell_contents,)
        case MethodType():
            members = value.__func__, value.__self__
        case partial():
            members = value.func, value.args, *value.keywords.items()
        case _:
            return "object", id(value)
    return type(value), *(behaviour(member, (*enclosing, id(value))) for member in members)


class Describer:
    """Turns components and their settings into what JSON can hold. `custom` collects those that go by name."""

    def __init__(self) -> None:
        self.custom: dict[str, Any] = {}
        self._behaviours_by_name: dict[str, dict[Hashable, int]] = {}

    def _unique_name(self, component: Any) -> str:
        """Different components of one name, as all lambdas are, get numbers, or they would load as one."""
        numbers = self._behaviours_by_name.setdefault(name_of(component), {})
        number = numbers.setdefault(behaviour(component), len(numbers) + 1)
        name = name_of(component) if number == 1 else f"{name_of(component)} #{number}"
        self.custom[name] = component
        return name

    def plain(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self.plain(member) for member in value]
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if value is None or isinstance(value, str | int | float):
            return value
        if Component.built_in.get(type(value).__name__) is type(value):
            return {"type": type(value).__name__, "settings": value.saved_settings(self)}
        return {"custom": self._unique_name(value)}


def rebuild(description: Any, custom: Mapping[str, Any]) -> Any:
    """The inverse of `Describer.plain`. It runs no code but fastbp's own constructors, which check their settings."""
    if isinstance(description, list):
        return tuple(rebuild(member, custom) for member in description)
    match description:
        case {"custom": str(name)}:
            if name not in custom:
                raise ValueError(f"it holds a part of your own, {name!r}: pass custom={{{name!r}: ...}}")
            return custom[name]
        case {"type": str(name), "settings": dict(settings)} if name in Component.built_in:
            try:
                return Component.built_in[name].from_saved(settings, custom)
            except TypeError as error:
                raise ValueError(f"the settings of {name} are wrong: {error}") from None
        case dict():
            raise ValueError(f"it holds a part that this version does not know: {str(description)[:80]}")
    return description
