"""Holds an answer to a JSON schema, with llguidance."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from everlite import _checks
from everlite._errors import Error, extra, first_line
from everlite._native.litert import Array

MAX_SCHEMA_DEPTH, MAX_SCHEMA_BYTES = 32, 1 << 17
# One fixed layout: given free white space, a small model pads for ever.
_LAYOUT = {"whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """The state of one answer."""

    def __init__(self, matcher: Any, stop_tokens: Sequence[int]) -> None:
        self._matcher, self.stop_tokens = matcher, stop_tokens

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self.stop_tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise Error(f"the JSON schema cannot be followed: {self._matcher.get_error().splitlines()[0]:.200}")

    def masked(self, logits: Array) -> Array:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._check()
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> bool:
        """Returns whether the value is complete, with nothing that could follow."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())


class Schemas:
    """Compiles schemas for one model."""

    def __init__(self, tokenizer_json: str, vocabulary: int, stop_tokens: Sequence[int]) -> None:
        self._arguments = tokenizer_json, vocabulary, list(stop_tokens) or None

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if not self._arguments[0]:
            raise Error("JSON schemas need a tokenizer.json, and this model has a SentencePiece tokenizer")
        try:
            return extra("llguidance", "serve").LLTokenizer(*self._arguments)
        except ValueError as error:
            raise Error(f"llguidance cannot use this model's tokenizer: {first_line(error)}") from None

    def compile(self, schema: object) -> Constraint:
        if not isinstance(schema, Mapping):
            raise Error(f"json_schema must be a JSON object, not {type(schema).__name__}")
        _checks.nesting("the JSON schema", schema, MAX_SCHEMA_DEPTH)
        matcher = extra("llguidance", "serve").LLMatcher
        try:
            if len(text := json.dumps(schema, allow_nan=False)) > MAX_SCHEMA_BYTES:
                raise Error(f"the JSON schema is over the limit of {MAX_SCHEMA_BYTES >> 10} KB")
            grammar = matcher.grammar_from_json_schema(text, overrides=_LAYOUT)
        except (TypeError, ValueError) as error:
            raise Error(f"the JSON schema is malformed: {first_line(error)}") from None
        constraint = Constraint(matcher(self._tokenizer, grammar, log_level=0), self._tokenizer.eos_tokens)
        constraint._check()
        return constraint
