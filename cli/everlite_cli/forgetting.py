"""Words what a conversation has forgotten since it was last told."""

from collections.abc import Mapping, Sequence
from typing import Any

import everlite

_QUOTED_CHARACTERS = 30
_MOST_QUOTED = 3  # messages; of more, only the first and the last
_WHOSE = {"user": "yours", "assistant": "the model's", "system": "the system prompt"}

Messages = Sequence[Mapping[str, Any]]


def _quoted(messages: Messages, index: int) -> str:
    message = messages[index]
    text = " ".join(str(message["content"] or message.get("reasoning_content", "")).split())
    if len(text) > _QUOTED_CHARACTERS:
        text = text[:_QUOTED_CHARACTERS].rstrip() + "..."
    return f'message {index + 1} ({_WHOSE.get(message["role"], message["role"])}, "{text}")'


def _listed(messages: Messages, indices: list[int]) -> str:
    if len(indices) > _MOST_QUOTED:
        return f"{_quoted(messages, indices[0])} to {_quoted(messages, indices[-1])}"
    return ", ".join(_quoted(messages, index) for index in indices)


def news(before: everlite.Forgotten, now: everlite.Forgotten, messages: Messages) -> str | None:
    """One line, or None if nothing more has gone."""
    gone = sorted(set(now.messages) - set(before.messages))
    cut = sorted(set(now.cut) - set(before.cut))
    more = now.tokens - before.tokens
    if more <= 0 and not gone and not cut:
        return None
    if before.tokens and more > 0:
        parts = [f"forgot {more} more tokens, {now.tokens} in all"]
    else:
        parts = [f"forgot {now.tokens} tokens"]
    if gone:
        parts.append(f"gone: {_listed(messages, gone)}")
    if not gone and not cut:  # the tokens came from a message that was cut already
        cut = now.cut[-1:]
    if cut:
        parts.append(f"partly gone: {_listed(messages, cut)}")
    return f"[{'; '.join(parts)}]"
