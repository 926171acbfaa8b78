"""A list that is as good as immutable, and grows without being copied."""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Log(Generic[T]):
    """The first `length` items of a list that it shares with its extensions, so it never sees their writes.

    Only the latest extension is good, since each writes over the one before. That suits a step that is tried again.
    """

    def __init__(self, items: list[T], length: int = 0) -> None:
        self._items = items
        self.length = length

    def extended(self, items: Iterable[T]) -> "Log[T]":
        self._items[self.length :] = items
        return Log(self._items, len(self._items))

    def items(self, start: int = 0) -> list[T]:
        return self._items[start : self.length]
