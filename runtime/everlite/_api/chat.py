"""What sets a chat apart from plain tokens: its history of messages, and what its evictions spare."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from everlite._api.history import History
from everlite._state.eviction import Rule, Turns
from everlite._tasks.forgotten import Chat
from everlite.common.arrays import common_prefix
from everlite.common.errors import Error, warn
from everlite.format.saved_session import Pin
from everlite.text.template import Message
from everlite.text.tokenizer import Tokenizer

_SYSTEM_ROLES = ("system", "developer")


def continued(
    tokenizer: Tokenizer, history: History, messages: Sequence[Message], variables: Mapping[str, Any]
) -> list[Message]:
    """Messages from the user or a tool alone are the next turn. Any other list is the whole conversation.

    The template renders all of it afresh, so text that was fed since the last turn goes into the next one.
    """
    whole = any(message["role"] in ("assistant", *_SYSTEM_ROLES) for message in messages)
    earlier = [] if whole else history.messages
    conversation = [*earlier, *messages]
    fed = history.fed
    text = tokenizer.decode(fed)
    if not text.strip():
        return conversation
    rendered = tokenizer.encode_chat(conversation, variables)
    if common_prefix(rendered, history.tokens[: history.length]) == history.length:  # it was fed to be read early
        return conversation
    has_markup = tokenizer.decode(fed[1:], skip_special_tokens=False) != tokenizer.decode(fed[1:])  # BOS is none
    if not whole and not has_markup:
        first, *others = messages
        return [*earlier, {**first, "content": f"{text}\n\n{first['content'] or ''}"}, *others]
    if text.strip() not in tokenizer.decode(rendered):
        warn(
            f"the {len(fed)} tokens that were fed to this session are in none of these messages, so they are"
            " forgotten; put their text in a message"
        )
    return conversation


def system_count(messages: Sequence[Message]) -> int:
    """How many of the first messages are a system prompt."""
    return next((i for i, message in enumerate(messages) if message["role"] not in _SYSTEM_ROLES), len(messages))


def as_chat(tokenizer: Tokenizer, messages: Sequence[Message], pin: Pin | None) -> Chat | None:
    if not messages:
        return None
    decode = functools.partial(tokenizer.decode_ids, skip_special_tokens=False)
    system = system_count(messages)
    if not pin:
        return Chat(messages, decode, system, pinned=0)
    return Chat(messages, decode, system, system + pin.messages, begun=bool(pin.text))


def repinned(
    pin: Pin, turns: Turns, messages: Sequence[Message], ids: Sequence[int], encode: Callable[[list[Message]], Any]
) -> Pin:
    """Where the pin ends among `ids`, the tokens of a later turn. It shrinks if pinned messages were taken back."""
    system = system_count(messages)
    count = max(0, min(pin.messages, len(messages) - 1 - system))
    text = pin.text if count == pin.messages else ""
    following = messages[system + count :]
    if text and not (following and str(following[0]["content"]).startswith(text)):  # it was fed to be read early
        return pin
    with suppress(Error):
        shared = common_prefix(encode([*messages[: system + count], {"role": "user", "content": f"{text}\n\n1"}]), ids)
        if not text:
            shared = next((i for i in reversed(range(shared)) if turns.starts_at(ids, i)), shared)
        return Pin(shared, count, text)
    return pin


def system_length(tokenizer: Tokenizer, turns: Turns, messages: Sequence[Message], variables: Mapping[str, Any]) -> int:
    """Tokens before the user's first turn. They include a system prompt that the template supplies itself."""
    variables = {name: value for name, value in variables.items() if name != "continue_final_message"}
    count = system_count(messages)
    with suppress(Error):
        one = tokenizer.encode_chat([*messages[:count], {"role": "user", "content": "a"}], variables)
        other = tokenizer.encode_chat([*messages[:count], {"role": "user", "content": "1"}], variables)
        shared = common_prefix(one, other)
        # Some templates put the system prompt inside the first user turn, and then no turn starts after it.
        return next((i for i in reversed(range(shared)) if turns.starts_at(one, i)), shared)
    return 0


def chat_rule(rule: Rule, turns: Turns, system_tokens: int, pinned_tokens: int = 0) -> Rule:
    most = rule.most_keep
    sinks = max(system_tokens, pinned_tokens)
    if sinks > most and rule.on_full == "evict":
        part = "the pinned part" if pinned_tokens else "the system prompt"
        warn(
            f"{part} has {sinks} tokens, and only its first {most} are kept when the context fills;"
            " raise the context or shorten it"
        )
    return dataclasses.replace(rule, keep=min(max(rule.keep, sinks), most), turns=turns)
