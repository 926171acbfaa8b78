"""Holds an answer to a JSON schema or a grammar, with llguidance."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from everlite.common import checks
from everlite.common.arrays import Array
from everlite.common.errors import Error, extra, first_line
from everlite.text import added_tokens

MAX_SCHEMA_DEPTH = 32
MAX_SCHEMA_BYTES = 1 << 17
_KEPT_GRAMMARS = 8  # an agent sends the same tools at every turn
_LIMITS = {"initial_lexer_fuel": 20_000_000, "max_grammar_size": 5_000_000}  # room for the most tools
# One fixed layout: given free white space, a small model pads for ever.
LAYOUT = {"whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ", ", "key_separator": ": "}


def _with_any_spelling(grammar: str) -> str:
    """The same grammar, which lets the model choose the tokens even of text that is fixed."""
    schema = json.loads(grammar)["grammars"][0]["json_schema"]
    return f'%llguidance {{"no_forcing": true}}\nstart: %json {json.dumps(schema)}'


def checked_schema(schema: object) -> str:
    """As JSON text."""
    if not isinstance(schema, Mapping):
        raise Error(f"json_schema must be a JSON object, not {type(schema).__name__}")
    checks.nesting("the JSON schema", schema, MAX_SCHEMA_DEPTH)
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Error(f"the JSON schema is malformed: {first_line(error)}") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise Error(f"the JSON schema is over the limit of {MAX_SCHEMA_BYTES >> 10} KB")
    return text


def _check(matcher: Any) -> None:
    if matcher.is_error():
        raise Error(f"the JSON schema cannot be followed: {matcher.get_error().splitlines()[0]:.200}")


class Constraint:
    """The state of one answer."""

    def __init__(self, start: Any, stop_tokens: frozenset[int], is_loose: bool = False) -> None:
        """`is_loose` says that it allows most of what a model would choose, so asking is quicker than masking."""
        self.stop_tokens = stop_tokens
        self.is_loose = is_loose
        self._start = start  # a matcher that never advances
        self._matcher = start.deep_copy()
        self._consumed: int | None = 0  # tokens; None while that is changing

    def copy(self) -> "Constraint":
        """At the start of an answer."""
        return Constraint(self._start, self.stop_tokens, self.is_loose)

    def follow(self, tokens: Sequence[int], answer_at: int) -> None:
        """Comes back to the answer's tokens, if an interrupt has left it somewhere else."""
        if self._consumed == len(tokens) - answer_at:
            return
        self._consumed = None
        self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(list(tokens[answer_at:]))
        self._consumed = len(tokens) - answer_at

    def allows(self, token: int) -> bool:
        """Where the text is fixed it says no, since only a mask knows the tokenizer's own spelling."""
        if token in self.stop_tokens:
            return bool(self._matcher.is_accepting())
        return not self._matcher.compute_ff_bytes() and self._matcher.validate_tokens([token]) == 1

    def masked(self, logits: Array) -> Array:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        _check(self._matcher)
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> bool:
        """Returns whether the value is complete, with nothing that could follow."""
        consumed = self._consumed
        assert consumed is not None
        self._consumed = None
        self._matcher.consume_token(token)
        self._consumed = consumed + 1
        _check(self._matcher)
        return bool(self._matcher.is_stopped())


class _AllText:
    """llguidance's tokenizer, with every token but the stop tokens as the text that it spells."""

    bos_token_id = None

    def __init__(self, tokenizer: Any) -> None:
        self.eos_token_id = tokenizer.eos_token
        self.special_token_ids = tokenizer.eos_tokens
        self.tokens = [tokenizer.decode_bytes([token]) for token in range(tokenizer.vocab_size)]
        self._encode = tokenizer.tokenize_bytes

    def __call__(self, text: bytes) -> list[int]:
        return list(self._encode(text))


class Schemas:
    """Compiles schemas for one model."""

    def __init__(self, read_tokenizer_json: Callable[[], str], vocabulary: int, stop_tokens: Sequence[int]) -> None:
        self._read_source = read_tokenizer_json
        self._vocabulary = vocabulary
        self._stop_tokens = list(stop_tokens)
        self._matcher = functools.lru_cache(_KEPT_GRAMMARS)(self._new_matcher)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        source = self._read_source()
        if not source:
            raise Error("JSON schemas need a tokenizer.json, and this model has a SentencePiece tokenizer")
        # Either can be the larger. llguidance pads its tokenizer, and a mask is cut to the model's logits.
        size = max(self._vocabulary, added_tokens.size_bound(source))
        try:
            return extra("llguidance", "serve").LLTokenizer(source, size, self._stop_tokens or None)
        except ValueError as error:
            raise Error(f"llguidance cannot use this model's tokenizer: {first_line(error)}") from None

    def _can_force(self, schema: Mapping[str, Any], banned: Sequence[int]) -> bool:
        """Where a schema leaves no choice of text, llguidance allows only the tokenizer's own spelling of it.

        That is a dead end if the spelling has a token that cannot be chosen: one that is banned, one that the model
        lacks, or an added token such as <tool_call>, which llguidance never accepts as text.
        """
        is_special = self._tokenizer.is_special_token
        if not all(is_special(token) for token in banned):
            return False
        text = json.dumps(schema, ensure_ascii=False).replace("\\", "")  # a pattern escapes the | of <|end|>
        return not any(token >= self._vocabulary or is_special(token) for token in self._tokenizer.tokenize_str(text))

    def compile(self, schema: object, banned: Sequence[int] = ()) -> Constraint:
        """`banned` are the tokens that the sampler may refuse."""
        text = checked_schema(schema)
        matcher = extra("llguidance", "serve").LLMatcher
        try:
            grammar = matcher.grammar_from_json_schema(text, overrides=LAYOUT)
            if not self._can_force(json.loads(text), banned):
                grammar = _with_any_spelling(grammar)
        except (TypeError, ValueError) as error:
            raise Error(f"the JSON schema is malformed: {first_line(error)}") from None
        start = matcher(self._tokenizer, grammar, log_level=0)
        _check(start)
        return Constraint(start, frozenset(self._tokenizer.eos_tokens))

    @functools.cached_property
    def _text_tokenizer(self) -> Any:
        llguidance = extra("llguidance", "serve")
        own = self._tokenizer
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_AllText(own)), own.vocab_size, own.eos_tokens)

    def _new_matcher(self, grammar: str, may_force: bool) -> Any:
        llguidance = extra("llguidance", "serve")
        stops = self._tokenizer.eos_tokens
        if not may_force or any(t >= self._vocabulary or t in stops for t in self._tokenizer.tokenize_str(grammar)):
            grammar = '%llguidance {"no_forcing": true}\n' + grammar
        limits = llguidance.LLParserLimits(**_LIMITS)
        start = llguidance.LLMatcher(self._text_tokenizer, grammar, log_level=0, limits=limits)
        _check(start)
        return start

    def compile_grammar(self, grammar: str, banned: Sequence[int]) -> Constraint:
        """`grammar` is in Lark, over text in which special tokens are spelled out."""
        stops = frozenset(self._tokenizer.eos_tokens)
        return Constraint(self._matcher(grammar, stops.issuperset(banned)), stops, is_loose=True)
