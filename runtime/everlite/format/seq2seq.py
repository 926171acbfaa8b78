"""The manifest of an encoder-decoder speech model, such as Whisper. docs/whisper.md describes each field."""

from dataclasses import dataclass
from typing import Any, Literal

from everlite.common.records import require
from everlite.format.layout import CacheLayout
from everlite.format.manifest import HEAD, HOP, Contents, MelSettings
from everlite.format.states import KVSpec, kv_states, uncached_states

ENCODE = "encode"
CROSS = "cross"  # turns the encoder's frames into cross-attention's keys and values
DECODE = "decode"
ALIGN = "align"
FUSED_ENCODE = "fused_encode"
TILED_ENCODE = "tiled_encode"
TILED_CROSS = "tiled_cross"
CROSS_PREFIX = "cross_"  # of the tensors of the cross state

STRIDE = 2  # mel frames in an encoder frame
FRAME_SAMPLES = STRIDE * HOP
SELF_STATE = 0
CROSS_STATE = 1
ENCODER_STATE = 2


@dataclass(frozen=True)
class ControlTokens:
    """The ids that tell the decoder what to do. An English-only model has no tasks."""

    start: int
    end: int
    previous: int  # begins a prompt
    no_speech: int
    no_timestamps: int  # all later ids are timestamps
    transcribe: int | None
    translate: int | None


@dataclass(frozen=True, kw_only=True)
class Seq2SeqManifest(Contents):
    format_version: int = 2
    kind: Literal["seq2seq"] = "seq2seq"
    mel: MelSettings
    frames: int  # of the encoder, in a window
    width: int
    vocabulary: int
    max_context: int  # of the decoder
    encoder: CacheLayout  # it keeps no cache; this gives the shape of its attention
    cache: CacheLayout  # of the decoder. The cross state has the same layers and heads, and `frames` slots
    tokens: ControlTokens
    languages: dict[str, int]  # -> token; empty for an English-only model
    suppress_tokens: list[int]
    begin_suppress_tokens: list[int]
    alignment_heads: list[list[int]]  # each a layer and a head of cross-attention, in the order of `queries`

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.width <= 1 << 14, "width is out of range")
        require(50 <= self.frames <= 1 << 14, "frames is out of range")
        require(16 <= self.max_context <= 1 << 14, "max_context is out of range")
        require(0 < self.vocabulary <= 1 << 22, "vocabulary is out of range")
        for layout in (self.encoder, self.cache):
            require(set(layout.forms) == {(None, layout.heads, layout.head_size)}, "its layers differ")
            require(layout.heads * layout.head_size == self.width, "its heads do not fill the width")
        control = [token for token in vars(self.tokens).values() if token is not None]
        tokens = *control, *self.languages.values(), *self.suppress_tokens, *self.begin_suppress_tokens
        require(all(0 <= token < self.vocabulary for token in tokens), "a token is out of range")
        require(not self.languages or self.tokens.transcribe is not None, "it has languages and no task")
        heads = [[layer, head] for layer in range(len(self.cache.layers)) for head in range(self.cache.heads)]
        require(0 < len(self.alignment_heads) <= len(heads), "it has no alignment heads, or too many")
        require(all(head in heads for head in self.alignment_heads), "an alignment head is out of range")

    @property
    def portable_signatures(self) -> list[str]:
        return [ENCODE, CROSS, DECODE, HEAD, ALIGN]

    @property
    def states(self) -> list[KVSpec]:
        """Self-attention's, cross-attention's, which is written once, and the encoder's."""
        return [*kv_states(self.cache, ""), *kv_states(self.cache, CROSS_PREFIX), *uncached_states(self.encoder)]

    def summary(self) -> dict[str, Any]:
        return {
            "kind": "speech",
            "layers": len(self.encoder.layers) + len(self.cache.layers),
            "vocabulary": self.vocabulary,
            "languages": sorted(self.languages) or ["en"],
        }
