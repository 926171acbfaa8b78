"""Sorts an answer's text, as it comes, into reasoning, content and tool calls."""

import copy
import secrets
import string
from dataclasses import dataclass, field

from everlite._chat import calls
from everlite._chat.grammar import Form

_ID_LETTERS = 9  # Mistral's templates insist on nine letters or digits


@dataclass(frozen=True)
class ToolCall:
    """In a chunk, `arguments` is the next piece of the call that has this index."""

    index: int
    id: str
    name: str
    arguments: str  # JSON. It is unfinished only if the limit cut the answer short


@dataclass
class Sorted:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Reader:
    """Its fields are replaced, never changed, so a shallow copy is independent."""

    def __init__(self, form: Form, continues: bool) -> None:
        """`continues` says that the answer's content has begun in the prompt."""
        self._form = form
        self._state = "start"
        if form.thinking == "open":
            self._state = "reasoning"
        elif continues:
            self._state = "answer"
        self._held = ""  # text that is not sorted yet; in the end, all of the calls
        self._trims = form.thinking == "open" and not continues  # white space at the start of the held text goes
        self._tools = {tool.name: tool for tool in form.tools}
        self._sent: tuple[tuple[str, int], ...] = ()  # of each call, its id and the characters of its arguments

    def copy(self) -> "Reader":
        return copy.copy(self)

    @property
    def has_called(self) -> bool:
        return bool(self._sent)

    def push(self, text: str, last: bool) -> Sorted:
        thoughts = self._form.thoughts
        syntax = self._form.syntax
        result = Sorted()
        self._held += text
        if self._state == "start":
            self._look_for(thoughts.start, last, found="reasoning", otherwise="answer")
            if self._state == "reasoning":
                self._pass(thoughts.start)
        if self._state == "reasoning":
            result.reasoning, found = self._up_to(thoughts.end, last)
            if found:
                self._pass(thoughts.end)
                self._state = "answer"
        if self._state == "answer" and syntax and (syntax.is_bare or self._form.schema):
            self._look_for(syntax.marker, last, found="calls", otherwise="content")
        elif self._state == "answer":
            result.content, found = self._up_to(syntax.marker if syntax else None, last)
            if found:
                self._state = "calls"
        if self._state == "content":
            result.content, _ = self._up_to(None, last)
        if self._state == "calls":
            result.calls = self._new_calls()
        return result

    def _look_for(self, tag: str, last: bool, found: str, otherwise: str) -> None:
        """At the start of the held text."""
        opening = self._held.lstrip()
        if opening.startswith(tag):
            self._held = opening
            self._state = found
        elif last or not tag.startswith(opening):
            self._state = otherwise

    def _pass(self, tag: str) -> None:
        self._held = self._held.removeprefix(tag)
        self._trims = True

    def _up_to(self, tag: str | None, last: bool) -> tuple[str, bool]:
        """Takes what is certainly before `tag`, less the white space there. Also says if the held text is now at it."""
        if self._trims:
            self._held = self._held.lstrip()
            self._trims = not self._held
        held = self._held
        if tag and tag in held:
            self._held = held[held.index(tag) :]
            return held[: held.index(tag)].rstrip(), True
        ready = held[: calls.undecided(held, tag)].rstrip() if tag and not last else held
        self._held = held[len(ready) :]
        return ready, False

    def _new_calls(self) -> list[ToolCall]:
        assert self._form.syntax
        sent = list(self._sent)
        pieces = []
        for index, call in enumerate(calls.translate(self._form.syntax, self._tools, self._held)):
            if index == len(sent):
                sent.append(("".join(secrets.choice(string.ascii_letters) for _ in range(_ID_LETTERS)), 0))
            call_id, length = sent[index]
            if len(call.arguments) > length:
                pieces.append(ToolCall(index, call_id, call.name, call.arguments[length:]))
                sent[index] = call_id, len(call.arguments)
        self._sent = tuple(sent)
        return pieces
