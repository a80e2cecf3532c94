"""A cache whose size is bounded."""

from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Recent(dict[Key, Item]):
    """Forgets its oldest entry when it is full. A hit costs no more than in a plain dict."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def add(self, key: Key, item: Item) -> Item:
        if len(self) >= self._limit and key not in self:
            del self[next(iter(self))]
        self[key] = item
        return item
