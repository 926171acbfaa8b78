"""The manifest of an embedding model. docs/embeddings.md describes each field."""

from dataclasses import dataclass
from typing import Any, Literal

from everlite.common.records import require
from everlite.format.layout import CacheLayout
from everlite.format.manifest import HEAD, Contents
from everlite.format.states import KVSpec, uncached_states

ENCODE = "encode"
FUSED_ENCODE = "fused_encode"
TILED_ENCODE = "tiled_encode"
MAX_LENGTH = 1 << 20  # tokens

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class Framing:
    """How a text becomes the tokens that are read."""

    max_length: int  # with the prefix and the suffix
    prefix: list[int]
    suffix: list[int]
    truncation_side: Literal["left", "right"]
    prompts: dict[str, str]
    default_prompt: str | None  # a name among those

    def __post_init__(self) -> None:
        require(len(self.prefix) + len(self.suffix) < self.max_length <= MAX_LENGTH, "max_length is out of range")
        require(self.default_prompt is None or self.default_prompt in self.prompts, "the default prompt is missing")


@dataclass(frozen=True)
class Pooling:
    """How a text's hidden states become its vector."""

    modes: list[PoolingMode]  # their results stand side by side
    include_prompt: bool
    head_width: int | None  # of the result of the signature `head`, which comes next; None if there is none
    normalise: bool  # to length 1, after that
    width: int  # the first so many channels are kept, last of all

    def __post_init__(self) -> None:
        require(bool(self.modes), "there is no pooling mode")


@dataclass(frozen=True)
class Positions:
    """A table of learnt positions."""

    rows: int
    padding_token: int | None  # RoBERTa's: it is also its own position, is not counted, and the count starts after it

    @property
    def first(self) -> int:
        return 0 if self.padding_token is None else self.padding_token + 1


@dataclass(frozen=True, kw_only=True)
class EmbeddingManifest(Contents):
    kind: Literal["embedding"] = "embedding"
    format_version: int = 2
    hidden_size: int
    heads: int  # of the queries
    vocabulary: int
    attention: CacheLayout  # nothing is cached, so its dtype is what the kernel rounds keys and values to
    causal: bool
    positions: Positions | None
    framing: Framing
    pooling: Pooling

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.hidden_size <= 1 << 16 and 0 < self.heads <= 1024, "the model has no shape")
        require(0 < self.vocabulary <= 1 << 22, "vocabulary is out of range")
        require(0 < self.pooling.width <= self.full_width <= 1 << 20, "the vectors' width is out of range")
        frame = [*self.framing.prefix, *self.framing.suffix]
        require(all(0 <= token < self.vocabulary for token in frame), "a special token is out of range")
        if self.positions:
            fits = 0 <= self.positions.first <= self.positions.rows - self.framing.max_length
            require(fits, "max_length is past the last position")

    @property
    def pooled_width(self) -> int:
        return len(self.pooling.modes) * self.hidden_size

    @property
    def full_width(self) -> int:
        """Of a vector, before any channels are left off."""
        return self.pooling.head_width or self.pooled_width

    @property
    def portable_signatures(self) -> list[str]:
        return [ENCODE, HEAD] if self.pooling.head_width else [ENCODE]

    @property
    def states(self) -> list[KVSpec]:
        return uncached_states(self.attention)

    def summary(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "layers": len(self.attention.layers),
            "vocabulary": self.vocabulary,
            "max_context": self.framing.max_length,
            "width": self.pooling.width,
            "prompts": self.framing.prompts,
        }
