"""Sorts a chat answer's text, as it comes, into reasoning and content, and notices where a tool call begins."""

from collections.abc import Generator, Iterator
from typing import Literal

THINK = "<think>"
END_THINK = "</think>"
_BARE_CALLS = ('{"name":', '[{"name":')  # with the white space taken out

Kind = Literal["content", "reasoning_content"]


def _undecided(text: str, tag: str) -> int:
    """Where the ending of `text` that may yet become `tag` starts, with the white space before it."""
    size = max(length for length in range(len(tag)) if text.endswith(tag[:length]))
    return len(text[: len(text) - size].rstrip())


class Markup:
    def __init__(self, thinking: bool, marker: str | None) -> None:
        """`thinking` says that the prompt has opened the reasoning.

        `marker` starts a tool call. It is empty if a call is bare JSON, and None if there are no tools.
        """
        self._state = "reasoning" if thinking else "start"
        self._marker = marker
        self._held = ""  # text that is not sorted yet
        self._trim = thinking  # white space at the start of the held text is dropped
        self.text = ""  # all of it; once `calling`, up to the call
        self.calling = False

    def push(self, text: str, last: bool) -> Iterator[tuple[Kind, str]]:
        self.text += text
        self._held += text
        if self._state == "start":
            opening = self._held.lstrip()
            if opening.startswith(THINK):
                self._pass_tag(THINK, "reasoning")
            elif last or not THINK.startswith(opening):
                self._state = "answer"
        if self._state == "reasoning":
            found = yield from self._up_to("reasoning_content", END_THINK, last)
            if found:
                self._pass_tag(END_THINK, "answer")
        if self._state == "answer":
            self._look_for_bare_call(last)
        if self._state == "content":
            found = yield from self._up_to("content", self._marker, last)
            if found:
                self._begin_call()

    def _pass_tag(self, tag: str, state: str) -> None:
        self._held = self._held.lstrip().removeprefix(tag)
        self._trim = True
        self._state = state

    def _look_for_bare_call(self, last: bool) -> None:
        """One can stand only at the beginning of the answer."""
        if self._marker != "":
            self._state = "content"
            return
        squeezed = "".join(self._held.split())
        if squeezed.startswith(_BARE_CALLS):
            self._begin_call()
        elif last or not any(call.startswith(squeezed) for call in _BARE_CALLS):
            self._state = "content"

    def _begin_call(self) -> None:
        self.calling = True
        self.text = self.text.removesuffix(self._held)

    def _take(self, size: int) -> str:
        text = self._held[:size]
        self._held = self._held[size:]
        return text

    def _up_to(self, kind: Kind, tag: str | None, last: bool) -> Generator[tuple[Kind, str], None, bool]:
        """Yields what is certainly before `tag`. Returns whether the held text now starts with it."""
        if self._trim:
            self._held = self._held.lstrip()
            self._trim = not self._held
        found = False
        if tag and tag in self._held:
            found = True
            ready = self._take(self._held.index(tag)).rstrip()
        elif tag and not last:
            ready = self._take(_undecided(self._held, tag))
        else:
            ready = self._take(len(self._held))
        if ready:
            yield kind, ready
        return found
