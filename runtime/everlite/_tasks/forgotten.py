"""What eviction has taken from a conversation."""

import functools
from collections import abc
from dataclasses import dataclass, field

from everlite._state.sequence import Sequence
from everlite.text.template import Message

Decode = abc.Callable[[list[int]], str]  # with the special tokens

_END_OF_THOUGHTS = "</think>"
_MOST_MARKUP = 256  # characters between two messages
_PROBE = 24  # characters


@dataclass(frozen=True)
class Chat:
    """A conversation's messages, and how its first tokens came from them."""

    messages: abc.Sequence[Message]
    decode: Decode
    system: int  # leading messages that are a system prompt
    pinned: int  # leading messages that are attention sinks for certain
    begun: bool = False  # whether the start of the next is too


def _text(message: Message) -> str:
    """Something of it that a template writes as it is."""
    content = str(message["content"] or "").rpartition(_END_OF_THOUGHTS)[2].strip()
    calls = message.get("tool_calls")
    if not content and calls:
        return str(calls[0].get("function", calls[0]).get("name", ""))
    return content


def _is_cut(text: str, survivors: str) -> bool:
    """Whether the surviving text starts inside it."""
    start = survivors.lstrip("\ufffd")[:_PROBE]
    return bool(start) and (start in text or any(text.endswith(start[:end]) for end in range(1, len(start))))


@dataclass(frozen=True, eq=False, repr=False)
class Forgotten:
    """The part of a conversation that is no longer in the KV cache. The model knows nothing of it."""

    tokens: int = 0
    _chat: Chat | None = None
    _sinks: list[int] = field(default_factory=list)
    _survivors: list[int] = field(default_factory=list)  # of the messages
    _answer: int | None = None  # the index of an answer that has lost its start

    @classmethod
    def of(
        cls, sequence: Sequence, length: int, chat: Chat | None, answer: tuple[int, int] | None = None
    ) -> "Forgotten":
        """After `length` tokens. `answer` is the index and first token of one that is not among the messages."""
        rule = sequence.rule
        tokens = sequence.tokens
        dropped = rule.dropped_after(tokens, sequence.progress.dropped, length - 1)  # the last may never be read
        if not dropped or not chat:
            return cls(dropped)
        index, stop = answer or (None, length)
        survivor = rule.keep + dropped
        if survivor <= stop:
            index = None
        return cls(dropped, chat, tokens[: rule.keep].tolist(), tokens[survivor:stop].tolist(), index)

    @property
    def messages(self) -> list[int]:
        """The indices of those that are wholly gone."""
        return list(self._found[0])

    @property
    def cut(self) -> list[int]:
        """The indices of those that are partly gone."""
        return list(self._found[1])

    def __repr__(self) -> str:
        return f"Forgotten(tokens={self.tokens}, messages={self.messages}, cut={self.cut})"

    @functools.cached_property
    def _found(self) -> tuple[list[int], list[int]]:
        """Only the tokens that are held are searched, from the last back, so a long chat costs no more than a short."""
        chat = self._chat
        if not chat:
            return [], []
        survivors = chat.decode(self._survivors)
        position = len(survivors)
        first = max(chat.system, chat.pinned)
        stop = len(chat.messages)  # the messages from here on are held whole
        while stop > first:
            text = _text(chat.messages[stop - 1])
            found = survivors.rfind(text, 0, position) if survivors else -1
            if found < 0 and position < len(text) + _MOST_MARKUP:
                break
            position = found if found >= 0 else position - len(text)  # a template may rewrite it, as in JSON
            stop -= 1

        sinks = chat.decode(self._sinks)
        cut = {index for index in range(chat.pinned, chat.system) if _text(chat.messages[index]) not in sinks}
        if stop > first and _is_cut(_text(chat.messages[stop - 1]), survivors):
            cut.add(stop - 1)
        if stop > first and chat.begun:
            cut.add(first)
        if self._answer is not None:
            cut.add(self._answer)
        return [index for index in range(first, stop) if index not in cut], sorted(cut)


NOTHING = Forgotten()
