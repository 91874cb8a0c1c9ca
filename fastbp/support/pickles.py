"""A pickle holds a versioned record and one public name, `fastbp.unpickled`, so that code may move between versions."""

import importlib
from typing import Any, ClassVar

FORMAT_VERSION = 2  # of files too
VERSION_KEY = "fastbp_format"


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"it has format {version}, newer than this fastbp's {FORMAT_VERSION}: upgrade fastbp")


class Pickled:
    """A user's subclass goes by its own name, as usual, but with the same record."""

    kinds: ClassVar[dict[str, type[Pickled]]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("fastbp."):
            Pickled.kinds[cls._kind_name()] = cls

    @classmethod
    def _kind_name(cls) -> str:
        return f"sklearn.{cls.__name__}" if cls.__module__.startswith("fastbp.sklearn.") else cls.__name__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        kind = self._kind_name() if Pickled.kinds.get(self._kind_name()) is type(self) else type(self)
        return unpickled, (kind,), {VERSION_KEY: FORMAT_VERSION, **self._pickled_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        try:
            check_version(state.get(VERSION_KEY, 1))
        except ValueError as error:
            raise ValueError(f"cannot load this pickle: {error}") from None
        self._restore_pickled({key: value for key, value in state.items() if key != VERSION_KEY})

    def _pickled_state(self) -> dict[str, Any]:
        return vars(self)

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        """The state may be of any format."""
        vars(self).update(state)


def unpickled(kind: Any) -> Any:
    """An empty object of this kind, which its pickle then fills in. Only `pickle` and `copy` need to call this."""
    if isinstance(kind, str):
        if kind.startswith("sklearn."):
            importlib.import_module("fastbp.sklearn")
        if kind not in Pickled.kinds:
            raise ValueError(f"cannot load this pickle: it holds a {kind}, which this fastbp lacks: upgrade fastbp")
        kind = Pickled.kinds[kind]
    return kind.__new__(kind)


unpickled.__module__ = "fastbp"
