"""A small cache, for plans."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any


class Recent:
    """The last few values that were built, so that ever new shapes do not fill the memory."""

    def __init__(self, limit: int = 8) -> None:
        self._limit, self._values = limit, OrderedDict[Hashable, Any]()

    def get(self, key: Hashable, build: Callable[[], Any]) -> Any:
        if (value := self._values.pop(key, None)) is None:
            value = build()
        self._values[key] = value
        if len(self._values) > self._limit:
            self._values.popitem(last=False)
        return value
