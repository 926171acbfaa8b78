"""Encodes a chat that goes on from a recent one, without rendering or tokenising its middle again.

It renders both chats with the middle left out, and applies the difference to the recent one's tokens.
"""

import functools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from everlite._chat.dialect import Dialect
from everlite.common.arrays import common_prefix
from everlite.common.errors import Error
from everlite.text.template import Message
from everlite.text.tokenizer import Tokenizer, copied

_KEPT_CHATS = 16
_SHORTEST = 8  # messages; a shorter chat has no middle worth leaving out
_PROBE_ROUNDS = 4


@dataclass(frozen=True)
class _Encoded:
    messages: list[Message]
    variables: Mapping[str, Any]
    ids: "array[int]"


def _last(messages: Sequence[Message], role: str, before: int) -> int:
    return next((index for index in reversed(range(before)) if messages[index]["role"] == role), 0)


def _middle(old: Sequence[Message], new: Sequence[Message]) -> tuple[int, int]:
    """From the first answer to a later one. Templates drop thoughts once the user speaks, so that turn stays in."""
    start = next((index for index, message in enumerate(old) if message["role"] == "assistant"), len(old))
    user_speaks = any(message["role"] == "user" for message in new[len(old) :])
    return start, _last(old, "assistant", _last(old, "user", len(old)) if user_speaks else len(old))


class ChatEncoder:
    """Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, dialect: Dialect) -> None:
        self._tokenizer = tokenizer
        self._dialect = dialect
        self._recent: list[_Encoded] = []  # newest first; replaced, never changed

    def encode(self, messages: list[Message], variables: Mapping[str, Any]) -> "array[int]":
        if len(messages) < _SHORTEST or not self._is_local:
            return self._whole(messages, variables)
        recent = self._recent
        old = next((each for each in recent if _leads_to(each, messages, variables)), None)
        ids = (old and self._spliced(old, messages)) or self._whole(messages, variables)
        known = old.messages if old else []
        kept = _Encoded(known + copied(messages[len(known) :]), old.variables if old else copied(variables), ids)
        self._recent = [kept, *(each for each in recent if each is not old)][:_KEPT_CHATS]
        return ids[:]

    def _whole(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> "array[int]":
        tokenizer = self._tokenizer
        return array("i", tokenizer.require_in_model(tokenizer.encode_chat(messages, variables)))

    def _spliced(self, old: _Encoded, messages: list[Message]) -> "array[int] | None":
        """None unless the shortened chats prove to be the start and the end of the whole ones."""
        start, stop = _middle(old.messages, messages)
        if stop <= start:
            return None
        try:
            before, after = (
                self._whole([*chat[:start], *chat[stop:]], old.variables) for chat in (old.messages, messages)
            )
        except Error:  # the whole chat may not have that fault, and otherwise names it better
            return None
        head = common_prefix(before, old.ids)
        shared = common_prefix(before, after)
        tail = before[min(head, shared) :]
        if old.ids[len(old.ids) - len(tail) :] != tail:
            return None
        return old.ids[: len(old.ids) - len(before) + shared] + after[shared:]

    @functools.cached_property
    def _is_local(self) -> bool:
        """Whether a message's text depends only on the first messages and the last. Some templates count calls."""
        chat: list[Message] = [{"role": "system", "content": "Be brief."}]
        for number in range(_PROBE_ROUNDS):
            call = {"id": f"call{number:05}", "function": {"name": "now", "arguments": {"zone": number}}}
            chat += [
                {"role": "user", "content": f"Question {number}"},
                {"role": "assistant", "content": "", "reasoning_content": f"Thought {number}", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": f"Result {number}"},
                {"role": "assistant", "content": f"Answer {number}", "reasoning_content": "Done."},
            ]
        try:
            messages, variables = self._dialect.prepared(chat, [], {})
            for length in range(len(messages) - 7, len(messages) - 2, 2):
                old = _Encoded(messages[:length], variables, self._whole(messages[:length], variables))
                spliced = self._spliced(old, messages[: length + 2])
                if spliced and spliced != self._whole(messages[: length + 2], variables):
                    return False
        except Error:
            return False
        return True


def _leads_to(old: _Encoded, messages: list[Message], variables: Mapping[str, Any]) -> bool:
    length = len(old.messages)
    return (
        old.messages[-1:] == messages[length - 1 : length]
        and old.variables == variables
        and old.messages == messages[:length]
    )
