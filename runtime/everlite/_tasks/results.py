"""What a model gives back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from everlite.common.errors import Error
from everlite.text.sampling import Logprobs

FinishReason = Literal["stop", "length"]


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


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # without the stop token
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprobs] | None = None


def join(stream: Iterable[Chunk]) -> Result:
    texts: list[str] = []
    tokens: list[int] = []
    logprobs: list[Logprobs] = []
    for chunk in stream:
        texts.append(chunk.text)
        tokens += chunk.tokens
        logprobs += chunk.logprobs or []
        if chunk.finish_reason and chunk.stats:
            asked = chunk.logprobs is not None
            return Result("".join(texts), tokens, chunk.finish_reason, chunk.stats, logprobs if asked else None)
    raise Error("the answer was cancelled, because its session was used for something else")
