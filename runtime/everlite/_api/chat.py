"""What sets a chat apart from plain tokens: its history of messages, and what its evictions spare."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from everlite._engine.eviction import Rule, Turns
from everlite.common.arrays import common_prefix
from everlite.common.errors import Error, warn
from everlite.text.template import Message
from everlite.text.tokenizer import Tokenizer

_SYSTEM_ROLES = ("system", "developer")


def continued(history: Sequence[Message], messages: Sequence[Message]) -> list[Message]:
    """Messages from the user or a tool alone are the next turn. Any other list is the whole conversation."""
    whole = any(message["role"] in ("assistant", *_SYSTEM_ROLES) for message in messages)
    return [*messages] if whole else [*history, *messages]


def system_length(tokenizer: Tokenizer, turns: Turns, messages: Sequence[Message], variables: Mapping[str, Any]) -> int:
    """Tokens before the user's first turn. They include a system prompt that the template supplies itself."""
    count = next((i for i, message in enumerate(messages) if message["role"] not in _SYSTEM_ROLES), len(messages))
    with suppress(Error):
        a, b = (tokenizer.encode_chat([*messages[:count], {"role": "user", "content": c}], variables) for c in "a1")
        shared = common_prefix(a, b)
        # Some templates put the system prompt inside the first user turn, and then no turn starts after it.
        return next((i for i in reversed(range(shared)) if turns.starts_at(a, i)), shared)
    return 0


def chat_rule(rule: Rule, turns: Turns, system_tokens: int) -> Rule:
    most = max(rule.keep, min(rule.context // 2, rule.context - rule.drop))
    if system_tokens > most and rule.on_full == "evict":
        warn(
            f"the system prompt has {system_tokens} tokens, and only its first {most} are kept when the context fills;"
            " raise the context or shorten it"
        )
    return dataclasses.replace(rule, keep=min(max(rule.keep, system_tokens), most), turns=turns)
