"""Turns tokens into text as they come, holding back what a later token could still change."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_INCOMPLETE = "\ufffd"
_LONGEST_TAIL = 3  # an unfinished character decodes to at most this many replacement characters
_WINDOW = 32  # tokens; bounds the work of a step when no character ever completes


def _shallow_copy(original: T) -> T:
    """It is made for every token, and `copy.copy` takes many times as long."""
    twin = object.__new__(type(original))
    twin.__dict__.update(original.__dict__)
    return twin


class Detokenizer:
    """Never splits a character. (The tokenizers library's own stream cannot flush, and so loses text.)"""

    def __init__(self, decode: Callable[[list[int]], str], anchor: list[int], continues: bool) -> None:
        """`anchor` is any plain token. Some decoders strip a leading space, so later text is decoded behind it.

        `continues` says that the text follows other text, and keeps its leading space.
        """
        self._decode = decode
        self._anchor = anchor
        self._started = continues
        self._skip = len(decode(anchor))
        self._pending: list[int] = []  # replaced, never changed, so a shallow copy is independent
        self._sent = 0  # characters of the pending tokens' text

    def copy(self) -> "Detokenizer":
        return _shallow_copy(self)

    def _anchored(self) -> str:
        return self._decode(self._anchor + self._pending)[self._skip :]

    def _text(self) -> str:
        return self._anchored() if self._started else self._decode(self._pending)

    def push(self, token: int) -> str:
        self._pending = [*self._pending, token]
        text = self._text()
        held = min(len(text) - len(text.rstrip(_INCOMPLETE)), _LONGEST_TAIL)
        new = text[self._sent : len(text) - held]
        self._sent += len(new)
        if not held:
            self._started = self._started or bool(self._anchored())
            self._pending = []
            self._sent = 0
        elif len(self._pending) > _WINDOW:
            unsent = len(text) - self._sent
            self._pending = self._pending[-_WINDOW // 2 :]
            self._started = True
            self._sent = max(0, len(self._text()) - unsent)
        return new

    def flush(self) -> str:
        return self._text()[self._sent :]


class StopStrings:
    """Passes text on up to the first stop string, and never any part of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = False
        self.match: str | None = None

    def copy(self) -> "StopStrings":
        return _shallow_copy(self)

    def push(self, text: str, last: bool = False) -> str:
        text = self._held + text
        # The one that ends first wins, so the result does not depend on where tokens break.
        matches = [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]
        if matches:
            self.found = True
            self._held = ""
            end, start = min(matches)
            self.match = text[start:end]
            return text[:start]
        cut = len(text)
        if not last:
            cut = min((_earliest_start(text, stop) for stop in self._stops), default=cut)
        self._held = text[cut:]
        return text[:cut]


def _earliest_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
