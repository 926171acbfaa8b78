"""The time and the memory that one rendering of a chat template may take."""

import re
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jinja2

SECONDS = 3
_CHARACTERS = 4 << 20
_TIMES_INPUT = 32
_COPIES_IN_A_CHARGE = 16
_MOST_PAIRS = 10**9  # of characters that one search may compare
_LARGEST_NUMBER = 1 << 64
_ITEM_WEIGHT = 8  # of a number, and of a container's own hold on anything
_WIDE_FIELD = re.compile(r"%[^a-z%]*(\d{4}|\*)|%\(|:[^{}]*(\d{4}[^{}]*\}|\{)")


class Budget:
    def __init__(self, inputs: object) -> None:
        self._weights: dict[int, tuple[object, int]] = {}  # holds each value, so that its id is not reused
        self._deadline = float("inf")
        size = self.weight(inputs)
        self.left = _CHARACTERS + _TIMES_INPUT * size
        self._deadline = time.thread_time() + SECONDS * (1 + size / _CHARACTERS)

    def spend(self, amount: int) -> None:
        self.left -= max(amount, 0)
        if self.left < 0:
            raise OverflowError("it builds too much text")
        if time.thread_time() > self._deadline:
            raise TimeoutError(f"it runs for more than {SECONDS} seconds")

    def weight(self, value: object) -> int:
        """About the length of its text."""
        if isinstance(value, str):
            return len(value) + 1
        if id(value) not in self._weights:
            if not isinstance(value, Collection) or isinstance(value, jinja2.Undefined):
                return _ITEM_WEIGHT
            parts = list(value)
            if isinstance(value, Mapping):
                parts += value.values()
            self._weights[id(value)] = value, _ITEM_WEIGHT + sum(map(self.weight, parts))
        return self._weights[id(value)][1]

    def made(self, value: Any) -> Any:
        """Charges a result. The containers inside it exist already, and count only when they are printed or copied."""
        if isinstance(value, Iterator):  # run now, since what it holds could not be weighed later
            items = self.made(list(value))
            value = iter(items)
            self._weights[id(value)] = value, self.weight(items)
        elif isinstance(value, list | tuple | dict | range):
            self.spend(_ITEM_WEIGHT * len(value))
            self.spend(sum(len(item) for item in value if isinstance(item, str)))
            if self.weight(value) > self.left:
                raise OverflowError("it builds too much text")
        elif isinstance(value, int) and abs(value) > _LARGEST_NUMBER:
            raise OverflowError("it makes too large a number")
        elif isinstance(value, str):
            self.spend(len(value))
        else:
            self.spend(0)
        return value

    def joined(self, size: int) -> None:
        """Charges for a string that is made of others. A template that adds to one string frees its old copies."""
        if size > self.left:
            raise OverflowError("it builds too much text")
        self.spend(size // _COPIES_IN_A_CHARGE)

    def foresee(self, name: str, subject: Any, others: list[Any]) -> None:
        """Charges for what an operation may add to its operands."""
        size = self.weight(subject)
        extra = sum(map(self.weight, others))
        if name == "replace":
            self.spend(max((str(subject).count(str(other)) for other in others), default=0) * extra)
        elif name == "join":
            gaps = len(subject) if isinstance(subject, Collection) else size
            self.spend(extra * gaps)
        elif name == "indent":
            self.spend(len(str(subject).splitlines()) * max([extra, *(n for n in others if isinstance(n, int))]))
        elif name == "format":
            text = str(subject)
            if _WIDE_FIELD.search(text):
                raise OverflowError("it formats too wide a field")
            self.spend((text.count("%") + text.count("{")) * (extra + 1000))
        elif isinstance(subject, str) and size * extra > _MOST_PAIRS:
            raise OverflowError("it searches too much text")


current_budget: ContextVar[Budget] = ContextVar("budget")


@contextmanager
def limited(inputs: object) -> Iterator[None]:
    """Compiling and rendering happen inside this. The limits grow with the size of the inputs."""
    token = current_budget.set(Budget(inputs))
    try:
        yield
    finally:
        current_budget.reset(token)
