"""An optimizer's `groups`: other settings for the parameters whose names match shell patterns."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any

type Groups = Mapping[str, Mapping[str, Any]]


def checked_groups(groups: Any, checks: Mapping[str, Callable[[Any, str], Any]]) -> Groups | None:
    """A copy that cannot be changed in place, for that would have no effect. `checks` has the settings allowed."""
    if groups is None:
        return None
    is_nested = isinstance(groups, Mapping) and all(isinstance(own, Mapping) for own in groups.values())
    if not (is_nested and all(isinstance(pattern, str) for pattern in groups)):
        raise ValueError(f'groups must be a dict such as {{"*.bias": {{"weight_decay": 0}}}}, got {groups!r:.200}')
    checked = {}
    for pattern, own in groups.items():
        if unknown := [name for name in own if name not in checks]:
            raise ValueError(f"the group {pattern!r} may set {', '.join(checks)}, but not {unknown[0]!r}")
        checked[pattern] = MappingProxyType({name: checks[name](value, name) for name, value in own.items()})
    return MappingProxyType(checked)


def as_dicts(groups: Groups | None) -> dict[str, dict[str, Any]] | None:
    return None if groups is None else {pattern: dict(own) for pattern, own in groups.items()}


def overrides(groups: Groups | None, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For each of a network's parameters, the settings of all the groups that match it. Later ones win."""
    found: dict[str, dict[str, Any]] = {name: {} for name in names}
    for pattern, own in (groups or {}).items():
        if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
            raise ValueError(f"the group {pattern!r} matches none of the parameters, which are {', '.join(names):.300}")
        for name in matches:
            found[name].update(own)
    return found
