"""What a model gives back."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from everlite._chat.reader import ToolCall
from everlite._tasks.forgotten import NOTHING, Forgotten
from everlite.common.errors import Error
from everlite.text.sampling import Logprobs

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's tokens, those that were not read again
    generated_tokens: int
    prefill_seconds: float  # until the first token was chosen
    decode_seconds: float  # from the first token to the last
    prefill_rate: float  # tokens a second
    decode_rate: float
    evictions: int
    drafted: int = 0
    accepted: int = 0
    replayed_tokens: int = 0  # older tokens that had to be read again, as after a long rewind
    forgotten_tokens: int = 0  # of the whole conversation, those that are no longer in the KV cache


@dataclass(frozen=True)
class Chunk:
    """The next piece of an answer. Its text may be empty, or belong to earlier tokens that were held back."""

    text: str
    tokens: list[int]
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None  # on the last chunk, as are the stats
    stats: Stats | None = None
    held: int = 0  # tokens in the cache; it falls at an eviction
    evictions: int = 0  # in the whole conversation
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # pieces of them
    stopped_by: int | str | None = None  # on the last chunk: the stop token or the stop string, if one ended it
    forgotten: Forgotten | None = field(default=None, compare=False)  # on the last chunk


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # without the stop token
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprobs] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    forgotten: Forgotten = field(default=NOTHING, compare=False)  # the answer counts as one more message


def whole_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [replace(own[0], arguments="".join(piece.arguments for piece in own)) for own in by_index.values()]


def join(stream: Iterable[Chunk]) -> Result:
    texts: list[str] = []
    tokens: list[int] = []
    logprobs: list[Logprobs] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    for chunk in stream:
        thoughts.append(chunk.reasoning)
        calls += chunk.tool_calls
        texts.append(chunk.text)
        tokens += chunk.tokens
        logprobs += chunk.logprobs or []
        if chunk.finish_reason and chunk.stats:
            asked = chunk.logprobs is not None
            return Result(
                text="".join(texts),
                tokens=tokens,
                finish_reason=chunk.finish_reason,
                stats=chunk.stats,
                logprobs=logprobs if asked else None,
                reasoning="".join(thoughts),
                tool_calls=whole_calls(calls),
                forgotten=chunk.forgotten or NOTHING,
            )
    raise Error("the answer was cancelled, because its session was used for something else")
