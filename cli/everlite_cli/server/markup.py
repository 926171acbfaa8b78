"""Sorts a chat answer's text, as it comes, into reasoning and content, and notices where a tool call begins."""

from collections.abc import Generator, Iterator
from typing import Literal

THINK, END_THINK = "<think>", "</think>"
_BARE_CALLS = ('{"name":', '[{"name":')  # with the white space taken out

Kind = Literal["content", "reasoning_content"]


def _undecided(text: str, tag: str) -> int:
    """Where the ending of `text` that may yet become `tag` starts, with the white space before it."""
    size = next((n for n in range(min(len(tag) - 1, len(text)), 0, -1) if text.endswith(tag[:n])), 0)
    return len(text[: len(text) - size].rstrip())


class Markup:
    def __init__(self, thinking: bool, marker: str | None) -> None:
        """`thinking` says that the prompt has opened the reasoning.

        `marker` starts a tool call. It is empty if a call is bare JSON, and None if there are no tools.
        """
        self._state = "reasoning" if thinking else "start"
        self._marker, self._held, self._trim = marker, "", thinking
        self.text = ""  # all of it; once `calling`, up to the call
        self.calling = False

    def push(self, text: str, last: bool) -> Iterator[tuple[Kind, str]]:
        self.text += text
        self._held += text
        if self._state == "start":
            opening = self._held.lstrip()
            if opening.startswith(THINK):
                self._state, self._held, self._trim = "reasoning", opening[len(THINK) :], True
            elif last or not THINK.startswith(opening):
                self._state = "answer"
        if self._state == "reasoning":
            found = yield from self._up_to("reasoning_content", END_THINK, last)
            if found:
                self._state, self._held, self._trim = "answer", self._held[len(END_THINK) :], True
        if self._state == "answer":  # its beginning, where a bare call would stand
            squeezed = "".join(self._held.split())
            if self._marker == "" and squeezed.startswith(_BARE_CALLS):
                self._begin_call()
            elif self._marker != "" or last or not any(call.startswith(squeezed) for call in _BARE_CALLS):
                self._state = "content"
        if self._state == "content" and (yield from self._up_to("content", self._marker or None, last)):
            self._begin_call()

    def _begin_call(self) -> None:
        self.calling, self.text = True, self.text[: len(self.text) - len(self._held)]

    def _up_to(self, kind: Kind, tag: str | None, last: bool) -> Generator[tuple[Kind, str], None, bool]:
        """Yields what is certainly before `tag`. Returns whether the held text now starts with it."""
        if self._trim:
            self._held = self._held.lstrip()
            self._trim = not self._held
        at = self._held.find(tag) if tag else -1
        cut = at if at >= 0 else _undecided(self._held, tag) if tag and not last else len(self._held)
        ready, self._held = self._held[:cut], self._held[cut:]
        if ready := ready.rstrip() if at >= 0 else ready:
            yield kind, ready
        return at >= 0
