"""A small cache, for plans."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any


class Recent:
    """`lru_cache`, for values that take more than their key to build."""

    def __init__(self, limit: int = 8) -> None:
        self._place: Callable[[Hashable], list[Any]] = lru_cache(limit)(lambda _: [])

    def get(self, key: Hashable, build: Callable[[], Any]) -> Any:
        if not (place := self._place(key)):
            place.append(build())
        return place[0]
