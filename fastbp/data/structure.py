"""One array, a tuple of arrays or a dict of them, as a flat list and back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

MAX_MEMBERS = 1000


class Structure(NamedTuple):
    keys: tuple[str, ...] | tuple[int, ...] | None = None  # a dict's, a tuple's positions, or None for one alone

    @staticmethod
    def of(value: Any, what: str, sequences: Any = tuple) -> Structure:
        """Only the `sequences` count as tuples."""
        if isinstance(value, Mapping):
            return Structure.checked(list(value), what, str)
        return Structure.checked(list(range(len(value))), what, int) if isinstance(value, sequences) else SINGLE

    @staticmethod
    def checked(keys: Any, what: str, kinds: Any = (str, int)) -> Structure:
        if keys is None:
            return SINGLE
        if not isinstance(keys, list) or not 1 <= len(keys) <= MAX_MEMBERS:
            raise ValueError(f"{what} must have from 1 to {MAX_MEMBERS} members")
        is_dict = all(isinstance(key, str) and key for key in keys) and len(set(keys)) == len(keys)
        if not (is_dict or (kinds is not str and keys == list(range(len(keys))))):
            raise ValueError(f"the keys of {what} must be text, got {keys!r:.80}")
        return Structure(tuple(keys) if is_dict else tuple(range(len(keys))))

    @property
    def is_dict(self) -> bool:
        return self.keys is not None and isinstance(self.keys[0], str)

    @property
    def size(self) -> int:
        return len(self.keys) if self.keys else 1

    def names(self, what: str) -> list[str]:
        """As a user would write them: x, x[0] or x['image']."""
        return [f"{what}[{key!r}]" for key in self.keys] if self.keys else [what]

    def split(self, value: Any, what: str, needs_all: bool = True) -> list[Any]:
        """Unless it `needs_all`, None stands for a member that is missing."""
        if not self.keys:
            return [value]
        if not self.is_dict:
            if not isinstance(value, tuple | list) or len(value) != len(self.keys):
                raise ValueError(f"expected {what} to be a tuple of {len(self.keys)}, got {_described(value)}")
            return list(value)
        if not hasattr(value, "keys"):
            raise ValueError(f"expected {what} to be a dict with the keys {list(self.keys)}, got {_described(value)}")
        given = list(value.keys())
        if set(given) - set(self.keys) or (needs_all and len(given) < len(self.keys)):
            raise ValueError(f"expected {what} to have the keys {list(self.keys)}, got {given}")
        return [value[key] if key in given else None for key in self.keys]

    def split_used(self, value: Any, what: str, is_used: Sequence[bool]) -> list[Any]:
        """A member that is not used may be missing, and is then None. The only one that is used may come alone."""
        is_alone = not (hasattr(value, "keys") if self.is_dict else isinstance(value, tuple | list))
        if self.keys and is_alone and sum(is_used) == 1 < self.size:
            return [value if own else None for own in is_used]
        members, names = self.split(value, what, needs_all=False), self.names(what)
        for member, name, own in zip(members, names, is_used, strict=True):
            if self.keys and own and member is None:
                raise ValueError(f"{name} is missing: the inputs are {', '.join(names)}")
        return members

    def split_if_given(self, value: Any, what: str) -> list[Any]:
        return [None] * self.size if value is None else self.split(value, what, needs_all=False)

    def join(self, members: Sequence[Any]) -> Any:
        if not self.keys:
            return members[0]
        return dict(zip(self.keys, members, strict=True)) if self.is_dict else tuple(members)


SINGLE = Structure()


def _described(value: Any) -> str:
    return f"{len(value)} members" if isinstance(value, tuple | list) else type(value).__name__
