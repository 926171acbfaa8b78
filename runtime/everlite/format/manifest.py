"""The contents of a bundle's `manifest.json`. docs/bundles.md describes each field."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from everlite.common import files
from everlite.common.records import require
from everlite.format.gpu import GpuGraphs
from everlite.format.layout import DRAFTER, CacheLayout, Drafter, Signature
from everlite.format.recurrence import Recurrence
from everlite.format.states import KVSpec, RecurrentSpec, kv_states
from everlite.format.static import StaticGraph

FORMAT_VERSION = 2  # the newest that is read. A bundle has the oldest that can describe it.
MANIFEST = "manifest.json"
GRAPH = "model.tflite"
TOKENIZER = "tokenizer.json"
TEMPLATE = "chat_template.jinja"
EMBEDDER = "embedder.tflite"
PER_LAYER_EMBEDDER = "per_layer_embedder.tflite"
PIECES = "tokenizer.model"
DRAFT_TOKENS = "draft_tokens.npy"
PREDECESSORS = "predecessors.npy"
SUCCESSORS = "successors.npy"

# The custom operators.
ATTENTION = "everlite.attention"
LINEAR = "everlite.linear"
CONVOLUTION = "everlite.convolution"
SCAN = "everlite.scan"
EXPERTS = "everlite.experts"
TILED_LINEAR = "everlite.tiled_linear"
OPERATORS = frozenset([ATTENTION, LINEAR, CONVOLUTION, SCAN, EXPERTS, TILED_LINEAR])

HEAD = "head"
PREDICT = "predict"
JOINT = "joint"
DIRECT = "direct_"  # begins the name of a signature's twin whose products are our own
FUSED_STEP = "fused_step"
FUSED_DECODE = "fused_decode"  # the same, with the logits of every row
FUSED_VERIFY = "fused_verify"  # its twin, so that neither changes shape when drafts come and go
FUSED_FILL = "fused_fill"  # the same, but only as far as the last layer that has a state of its own
FUSED_DRAFT = "fused_draft"

RATE = 16_000  # samples in a second
HOP = 160  # samples in a mel frame
SUBSAMPLING = 8  # mel frames in an encoder frame
FRAME_SECONDS = HOP * SUBSAMPLING / RATE
MEL_CONTEXT = 7  # mel frames before a chunk that the subsampling sees
JOINT_ROWS = 4  # encoder frames in one run of the joint


@dataclass(frozen=True)
class File:
    size: int
    sha256: str

    def __post_init__(self) -> None:
        require(len(self.sha256) == 64 and not self.sha256.strip("0123456789abcdef"), "a hash is malformed")


@dataclass(frozen=True)
class Span:
    """Bytes of a file."""

    start: int
    stop: int

    def __post_init__(self) -> None:
        require(0 <= self.start < self.stop, "a span of bytes is empty")


def listed(folder: Path) -> dict[str, File]:
    return {path.name: File(path.stat().st_size, files.sha256(path)) for path in sorted(folder.iterdir())}


@dataclass(frozen=True)
class SamplingDefaults:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name in ("temperature", "top_p", "min_p", "repetition_penalty"):
            require(math.isfinite(getattr(self, name)), f"{name} is not finite")


@dataclass(frozen=True)
class Affixes:
    prefix: str
    suffix: str


@dataclass(frozen=True)
class Thoughts:
    """An earlier answer loses everything up to its last `end`."""

    end: str
    strip: Literal["nothing", "newlines", "space"]  # from the rest: newlines at its start, or white space around it


@dataclass(frozen=True)
class TurnFormat:
    """A chat is `start`, a system turn or else `default_system`, the other turns, and `answer`."""

    start: str
    default_system: str
    system: Affixes | None
    user: Affixes
    assistant: Affixes
    answer: str
    trim: bool  # whether a message loses the white space around it
    thoughts: Thoughts | None = None


@dataclass(frozen=True)
class Fused:
    """Signatures that need our own kernels. A runtime that lacks one of their operators runs the others."""

    signatures: list[str]
    operators: list[str]


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What every kind of manifest has."""

    format_version: int = 1
    source: str
    revision: str | None
    model_type: str
    options: dict[str, str]
    files: dict[str, File]
    fused: Fused | None = None
    direct: Fused | None = None
    tiled: Fused | None = None  # like `direct`, for processors with AMX
    tables: list[Span] | None = None  # parts of the graph's file from which a step reads only a few rows

    def __post_init__(self) -> None:
        has_tokenizer = TOKENIZER in self.files or PIECES in self.files
        require(GRAPH in self.files and has_tokenizer, f"it must list {GRAPH} and {TOKENIZER}")
        for name in self.files:
            require(name[:1].isalnum() and not set(name) & set("/\\:\0"), f"{name!r} points outside the bundle")
        require(all(span.stop <= self.files[GRAPH].size for span in self.tables or []), "a table is outside the graph")

    @property
    def resident_bytes(self) -> int:
        """Of the weights that steps need in memory."""
        return self.files[GRAPH].size - sum(table.stop - table.start for table in self.tables or [])

    @property
    def portable_signatures(self) -> list[str]:
        """Those that run where our kernels do not."""
        raise NotImplementedError

    @property
    def states(self) -> list[KVSpec]:
        """Those that the attention kernel reads, in the order that the fused signatures number them."""
        return []

    def summary(self) -> dict[str, Any]:
        """Its own fields of `BundleInfo`: at least `kind`, `layers` and `vocabulary`."""
        raise NotImplementedError

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n", newline="\n")


@dataclass(frozen=True, kw_only=True)
class Manifest(Contents):
    kind: Literal["text"] = "text"
    width: int
    vocabulary: int
    max_context: int
    signatures: dict[str, Signature]
    cache: CacheLayout
    stop_tokens: list[int]
    special_tokens: dict[str, str]
    sampling: SamplingDefaults
    suppress_tokens: list[int] | None = None  # never chosen
    begin_suppress_tokens: list[int] | None = None  # never chosen as an answer's first token
    turns: TurnFormat | None = None
    captures: list[int] | None = None  # the layers whose outputs each step returns
    drafter: Drafter | None = None
    static: StaticGraph | None = None  # in place of `signatures`, for another exporter's graph
    learnt_positions: bool = False  # format 2: a step also takes `positions`, and no token can be evicted
    recurrence: Recurrence | None = None  # format 2
    portable_rows: int | None = None  # format 2: the most that a step of built-in operators should have, for its memory
    layers: int | None = None  # of the model; None if each has a layer of the cache
    gpu: GpuGraphs | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        captures = len(self.captures or [])
        new_layouts = not self.cache.is_uniform or captures > len(self.cache.layers)
        if self.learnt_positions or self.recurrence or self.portable_rows or new_layouts:
            object.__setattr__(self, "format_version", 2)
        if self.static and self.static.needs_format_2:
            object.__setattr__(self, "format_version", 2)
        require(0 < self.width <= 1 << 16, "width is out of range")
        require(0 < self.vocabulary <= 1 << 22, "vocabulary is out of range")
        require(self.portable_rows is None or self.portable_rows > 0, "portable_rows must be positive")
        require(self.max_context > 0, "max_context must be positive")
        require(all(0 <= token < self.vocabulary for token in self.stop_tokens), "a stop token is out of range")
        suppressed = [*(self.suppress_tokens or []), *(self.begin_suppress_tokens or [])]
        require(all(0 <= token < self.vocabulary for token in suppressed), "a suppressed token is out of range")
        require(captures <= self.depth, "there are more captures than layers")
        if self.static:
            require([spec.window for spec in self.states] == [None], "a static graph has neither windows nor a drafter")
            require(not self.recurrence, "a static graph declares its own recurrent state")
            require(self.static.logits.size == self.vocabulary, "the vocabulary is not that of the graph's logits")
        if self.gpu:
            require(
                self.gpu.slots.keys() == {spec.name for spec in self.states}, "the GPU's states are not the model's"
            )
        if self.drafter:
            self._check_drafter(self.drafter)

    def _check_drafter(self, drafter: Drafter) -> None:
        require(0 <= drafter.mask_token < self.vocabulary, "the drafter's mask token is out of range")
        require(0 < drafter.vocabulary <= self.vocabulary, "the drafter's vocabulary is wrong")
        tables = set()
        if drafter.vocabulary < self.vocabulary:
            tables.add(DRAFT_TOKENS)
        if drafter.selector_rank:
            tables |= {PREDECESSORS, SUCCESSORS}
        require(tables <= self.files.keys(), "it must list the drafter's tables")

    @property
    def portable_signatures(self) -> list[str]:
        return [*self.signatures, HEAD, *["draft"] * bool(self.drafter)]

    def summary(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "layers": self.depth,
            "vocabulary": self.vocabulary,
            "max_context": self.max_context,
            "stop_tokens": self.stop_tokens,
            "sampling": vars(self.sampling),
            "chat": TEMPLATE in self.files,
            "drafter": bool(self.drafter),
            "gpu": bool(self.gpu or self.static),
        }

    @property
    def identity(self) -> str:
        """What a saved session names. Exports that differ only in the GPU's signatures have the same."""
        return self.gpu.cpu_sha256 if self.gpu else self.files[GRAPH].sha256

    @property
    def depth(self) -> int:
        return self.layers or len(self.cache.layers)

    @property
    def caches(self) -> dict[str, CacheLayout]:
        """By the prefix of their tensors' names."""
        caches = {"": self.cache}
        if self.drafter:
            caches[DRAFTER] = self.drafter.cache
        return caches

    @property
    def states(self) -> list[KVSpec]:
        return [state for prefix, cache in self.caches.items() for state in kv_states(cache, prefix)]


@dataclass(frozen=True)
class MelSettings:
    bins: int
    window: int  # samples
    fft: int
    preemphasis: float

    def __post_init__(self) -> None:
        require(0 < self.bins <= 512 and HOP <= self.window <= self.fft <= 4096, "the mel settings are out of range")
        require(0 <= self.preemphasis <= 1, "the pre-emphasis is out of range")
        require(not self.window % 2 and not self.fft % 2, "the mel window and the FFT must be of even length")


@dataclass(frozen=True, kw_only=True)
class SpeechManifest(Contents):
    kind: Literal["speech"] = "speech"
    mel: MelSettings
    layers: int
    width: int
    heads: int
    kernel: int
    left_context: int  # frames
    lookaheads: list[int]
    default_lookahead: int
    wide: int  # frames in a step over a whole file
    prompts: int  # 0 if the model takes none
    default_prompt: int
    languages: dict[str, int]  # -> prompt
    decoder_width: int
    decoder_layers: int
    vocabulary: int
    blank: int
    max_symbols: int  # tokens on one frame

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.layers, self.heads, self.kernel - 1, self.left_context, self.wide, self.decoder_layers
        require(all(0 < size <= 1024 for size in (*sizes, self.max_symbols)), "the model has no shape")
        require(all(0 < size <= 1 << 14 for size in (self.width, self.decoder_width)), "the model has no width")
        require(0 <= self.blank < self.vocabulary <= 1 << 22, "the blank is out of range")
        require(all(0 <= ahead < self.wide for ahead in self.lookaheads), "a look-ahead is out of range")
        prompts = self.default_prompt, *self.languages.values()
        require(all(0 <= prompt < (self.prompts or 1) <= 1 << 14 for prompt in prompts), "a prompt is out of range")

    @property
    def portable_signatures(self) -> list[str]:
        return [*(f"encode_{frames}" for frames in self.chunk_sizes), PREDICT, JOINT]

    def summary(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "layers": self.layers,
            "vocabulary": self.vocabulary,
            "lookaheads": self.lookaheads,
            "languages": sorted(self.languages),
        }

    @property
    def chunk_sizes(self) -> list[int]:
        """In frames. Each has a signature of the encoder."""
        return sorted({self.wide, *(lookahead + 1 for lookahead in self.lookaheads)})

    @property
    def kv_state(self) -> KVSpec:
        """The encoder's, whose window is its left context."""
        layers = list(range(self.layers))
        head_size = self.width // self.heads
        return KVSpec("", 0, "float32", self.heads, head_size, self.left_context, layers, [None] * self.layers)

    @property
    def recurrent_states(self) -> list[RecurrentSpec]:
        return [
            RecurrentSpec("convolution", (self.layers, self.kernel - 1, self.width)),
            RecurrentSpec("predictor", (1, 2 * self.decoder_layers * self.decoder_width)),
        ]
