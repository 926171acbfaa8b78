"""Settles what one answer may be, and compiles the constraint that holds it to that."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from everlite._chat import schemas
from everlite._chat.dialect import Dialect
from everlite._chat.grammar import Form, Thinking, log_once
from everlite._chat.tools import Offer
from everlite.text.constraint import checked_schema
from everlite.text.tokenizer import Tokenizer

_PROMPT_TAIL = 16  # tokens, in which a prompt may have opened or closed a thought


def relaxed_schema(schema: object) -> Mapping[str, Any]:
    """As much of an answer's schema as can be enforced."""
    relaxed, lost = schemas.relaxed(json.loads(checked_schema(schema)), forgiving=False)
    if lost:
        log_once("the answer's schema", ", ".join(dict.fromkeys(lost)))
    return relaxed


def _thinking(dialect: Dialect, tail: str, is_free: bool, variables: Mapping[str, Any]) -> Thinking:
    """An answer that must be JSON or a call thinks first only if it was asked to."""
    thoughts = dialect.thoughts
    if tail.rstrip().endswith(thoughts.start):
        return "open"
    asked = variables.get("enable_thinking") is True and not tail.rstrip().endswith(thoughts.end)
    return "allowed" if is_free or asked else "none"


def form_of(
    dialect: Dialect,
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    offer: Offer,
    schema: Mapping[str, Any] | None,
    variables: Mapping[str, Any],
) -> Form:
    tail = tokenizer.decode_ids(list(prompt[-_PROMPT_TAIL:]), skip_special_tokens=False)
    return Form(
        thoughts=dialect.thoughts,
        thinking=_thinking(dialect, tail, schema is None and not offer.required, variables),
        schema=None if schema is None else checked_schema(schema),
        syntax=dialect.syntax if offer.allowed else None,
        tools=offer.allowed,
        required=offer.required,
        parallel=offer.parallel,
    )


def hidden_tokens(tokenizer: Tokenizer, form: Form) -> frozenset[int]:
    """The special tokens that the reader is not to see: all but those that mark up thoughts and calls."""
    markup = "\0".join([form.thoughts.start, form.thoughts.end, *(form.syntax.literals if form.syntax else [])])
    added = tokenizer.added_tokens.items()
    return frozenset(index for index, token in added if token.special and token.content not in markup)
