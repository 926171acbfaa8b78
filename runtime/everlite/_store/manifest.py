"""The contents of a bundle's `manifest.json`. docs/bundles.md describes each field."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from everlite import _checks
from everlite._errors import Error, NewerFormatError
from everlite._store import files, records

FORMAT_VERSION = 1
MANIFEST, GRAPH, TOKENIZER, TEMPLATE = "manifest.json", "model.tflite", "tokenizer.json", "chat_template.jinja"
EMBEDDER, PIECES = "embedder.tflite", "tokenizer.model"
DRAFT_TOKENS, PREDECESSORS, SUCCESSORS = "draft_tokens.npy", "predecessors.npy", "successors.npy"
DRAFTER = "draft_"  # begins the names of a drafter's inputs and outputs
PORT_TYPES = {"float32": 4, "int32": 4, "float16": 2, "int16": 2, "int8": 1, "bool": 1}  # -> bytes
MAX_BLOCK = 64
RATE, HOP, SUBSAMPLING = 16_000, 160, 8  # samples in a second, and in a mel frame; mel frames in an encoder frame
FRAME_SECONDS = HOP * SUBSAMPLING / RATE
MEL_CONTEXT, JOINT_ROWS = 7, 4
SMALLEST_SCALE = 1e-30  # added to the largest magnitude of a row of an int8 cache, which is its scale


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


@dataclass(frozen=True)
class File:
    size: int
    sha256: str

    def __post_init__(self) -> None:
        _require(len(self.sha256) == 64 and not self.sha256.strip("0123456789abcdef"), "a hash is malformed")


def listed(folder: Path) -> dict[str, File]:
    return {path.name: File(path.stat().st_size, files.sha256(path)) for path in sorted(folder.iterdir())}


@dataclass(frozen=True)
class Rotary:
    """Channels i and i + len(frequencies) of a head turn together, by position * frequencies[i] radians."""

    frequencies: list[float]
    factor: float = 1.0  # multiplies cosine and sine (YaRN, LongRoPE)
    long_after: int | None = None  # a context above this uses `long_frequencies` throughout
    long_frequencies: list[float] | None = None

    def __post_init__(self) -> None:
        long = self.frequencies if self.long_after is None else self.long_frequencies or []
        _require(0 < len(self.frequencies) == len(long), "the rotary frequencies are incomplete")

    @classmethod
    def from_base(cls, base: float, channels: int) -> "Rotary":
        """Plain RoPE: `base` is a config's rope_theta, and `channels` the head size, or the part of it that turns."""
        base, channels = _checks.number("base", base, 1, 1e30), _checks.integer("channels", channels, 2, 4096)
        return cls([base ** (-2 * index / channels) for index in range(channels // 2)])


@dataclass(frozen=True)
class Layer:
    rotary: int | None  # index into the layout's rotaries
    window: int | None  # a sliding layer sees this many tokens, the current one included


@dataclass(frozen=True)
class CacheLayout:
    dtype: Literal["float32", "int8"]
    heads: int
    head_size: int
    layers: list[Layer]
    rotaries: list[Rotary]

    def __post_init__(self) -> None:
        _require(0 < self.heads <= 1024 and 0 < self.head_size <= 4096 and bool(self.layers), "the cache has no shape")
        _require(all(2 * len(r.frequencies) <= self.head_size for r in self.rotaries), "too many rotary frequencies")
        for layer in self.layers:
            _require(layer.rotary is None or 0 <= layer.rotary < len(self.rotaries), "a layer's rotary is missing")
            _require(layer.window is None or layer.window > 0, "a layer's window is empty")

    @property
    def slot_bytes(self) -> int:
        """One token's key and value in one layer."""
        return 2 * self.heads * (self.head_size + 4 if self.dtype == "int8" else 4 * self.head_size)

    @property
    def by_layer(self) -> list[Rotary | None]:
        return [None if layer.rotary is None else self.rotaries[layer.rotary] for layer in self.layers]

    @property
    def banks(self) -> dict[int | None, list[int]]:
        """Window -> the layers that have it. They share one mask and one number of slots."""
        windows = dict.fromkeys(layer.window for layer in self.layers)
        return {w: [i for i, layer in enumerate(self.layers) if layer.window == w] for w in windows}


@dataclass(frozen=True)
class BankLayout:
    """The layers of one cache that have the same window."""

    cache: CacheLayout
    prefix: str  # of its tensors' names
    index: int
    window: int | None
    layers: list[int]

    @property
    def slot_bytes(self) -> int:
        return len(self.layers) * self.cache.slot_bytes


@dataclass(frozen=True)
class Drafter:
    """A DFlash drafter. Every step of the model also returns the new rows of the drafter's cache."""

    cache: CacheLayout
    block: int  # rows: the newest token, then masks
    mask_token: int
    vocabulary: int  # if it is not the model's, DRAFT_TOKENS has the id of each logit
    causal: bool | None  # inside the block; None is for sliding layers only
    selector_rank: int = 0  # 0 is no selector
    selector_top_k: int = 0

    def __post_init__(self) -> None:
        _require(2 <= self.block <= MAX_BLOCK and 0 <= self.selector_rank <= 4096, "the drafter has no shape")
        _require(bool(self.selector_rank) <= self.selector_top_k <= self.vocabulary, "the selector has no shape")


@dataclass(frozen=True)
class Signature:
    """The shape of a step. None marks the axis that is chosen at run time."""

    sessions: int | None
    rows: int | None  # of each session


@dataclass(frozen=True)
class Port:
    """An input or an output of a static graph."""

    name: str
    shape: list[int]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class StaticSignature:
    inputs: dict[str, Port]  # by role: tokens or embeddings, positions, and perhaps mask
    outputs: list[Port]  # other than the caches

    @property
    def rows(self) -> int:
        return self.inputs["positions"].size


@dataclass(frozen=True)
class StaticGraph:
    """A graph in LiteRT-LM's contract: it has a fixed number of slots, and writes its own cache."""

    signatures: dict[str, StaticSignature]
    keys: list[Port]  # by layer
    values: list[Port]
    key_axis: int  # of the tokens
    value_axis: int
    embedder: dict[str, list[Port]] | None  # its signature's name -> its input and its output
    rotary: list[Rotary | None] | None = None  # by layer, if known
    start_token: int | None = None
    stop_strings: list[str] | None = None

    def __post_init__(self) -> None:
        ports = [
            *self.keys,
            *self.values,
            *(p for s in self.signatures.values() for p in (*s.inputs.values(), *s.outputs)),
        ]
        sane = (0 < len(p.shape) < 8 and min(p.shape) > 0 and p.size < 1 << 32 and p.dtype in PORT_TYPES for p in ports)
        _require(all(sane) and all(len(port.shape) == 4 for port in self.keys + self.values), "a tensor is misshapen")
        _require(bool(self.keys) and {self.key_axis, self.value_axis} <= {1, 2, 3}, "the cache has no layout")
        complete = all("positions" in signature.inputs for signature in self.signatures.values())
        _require(complete and "decode" in self.signatures, "a signature is incomplete")
        for signature in self.signatures.values():
            mask, ids = signature.inputs.get("mask"), signature.inputs.get("embeddings" if self.embedder else "tokens")
            _require(not mask or mask.shape == [1, 1, signature.rows, self.length], "a mask is misshapen")
            _require(bool(ids and ids.shape[:2] == [1, signature.rows]), "the tokens are misshapen")
        _require(any(port.name == "logits" for port in self.signatures["decode"].outputs), "there are no logits")

    @property
    def length(self) -> int:
        return self.keys[0].shape[self.key_axis]

    @property
    def nbytes(self) -> int:
        return sum(port.size * PORT_TYPES[port.dtype] for port in self.keys + self.values)

    @property
    def prefills(self) -> list[int]:
        return sorted(signature.rows for signature in self.signatures.values() if signature.rows > 1)

    @property
    def logits(self) -> Port:
        return next(port for port in self.signatures["decode"].outputs if port.name == "logits")


@dataclass(frozen=True)
class SamplingDefaults:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class Affixes:
    prefix: str
    suffix: str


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


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What every kind of manifest has."""

    format_version: int = FORMAT_VERSION
    source: str
    revision: str | None
    model_type: str
    options: dict[str, str]
    files: dict[str, File]

    def __post_init__(self) -> None:
        _require(
            GRAPH in self.files and bool({TOKENIZER, PIECES} & self.files.keys()),
            f"it must list {GRAPH} and {TOKENIZER}",
        )
        for name in self.files:
            _require(name[:1].isalnum() and not set(name) & set("/\\:\0"), f"{name!r} points outside the bundle")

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
    turns: TurnFormat | None = None
    captures: list[int] | None = None  # the layers whose outputs each step returns
    drafter: Drafter | None = None
    static: StaticGraph | None = None  # in place of `signatures`, for another exporter's graph

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(0 < self.width <= 1 << 16 and 0 < self.vocabulary <= 1 << 22, "the model has no shape")
        _require(self.max_context > 0, "max_context must be positive")
        _require(all(0 <= token < self.vocabulary for token in self.stop_tokens), "a stop token is out of range")
        _require(len(self.captures or []) <= len(self.cache.layers), "there are more captures than layers")
        if d := self.drafter:
            _require(0 <= d.mask_token < self.vocabulary >= d.vocabulary > 0, "the drafter's vocabulary is wrong")
            needed = [DRAFT_TOKENS] * (d.vocabulary < self.vocabulary)
            needed += [PREDECESSORS, SUCCESSORS] if d.selector_rank else []
            _require(self.files.keys() >= set(needed), "it must list the drafter's tables")

    @property
    def caches(self) -> dict[str, CacheLayout]:
        """By the prefix of their tensors' names."""
        return {"": self.cache} | ({DRAFTER: self.drafter.cache} if self.drafter else {})

    @property
    def banks(self) -> list[BankLayout]:
        return [
            BankLayout(cache, prefix, index, window, layers)
            for prefix, cache in self.caches.items()
            for index, (window, layers) in enumerate(cache.banks.items())
        ]


@dataclass(frozen=True)
class MelSettings:
    bins: int
    window: int  # samples
    fft: int
    preemphasis: float

    def __post_init__(self) -> None:
        _require(0 < self.bins <= 512 and HOP <= self.window <= self.fft <= 4096, "the mel settings are out of range")
        _require(0 <= self.preemphasis <= 1, "the pre-emphasis is out of range")
        _require(not self.window % 2 and not self.fft % 2, "the mel window and the FFT must be of even length")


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
        _require(all(0 < size <= 1024 for size in (*sizes, self.max_symbols)), "the model has no shape")
        _require(all(0 < size <= 1 << 14 for size in (self.width, self.decoder_width)), "the model has no width")
        _require(0 <= self.blank < self.vocabulary <= 1 << 22, "the blank is out of range")
        _require(all(0 <= ahead < self.wide for ahead in self.lookaheads), "a look-ahead is out of range")
        prompts = self.default_prompt, *self.languages.values()
        _require(all(0 <= prompt < (self.prompts or 1) <= 1 << 14 for prompt in prompts), "a prompt is out of range")


def read(folder: Path) -> Manifest | SpeechManifest:
    path = folder / MANIFEST
    data = records.read_json(path)
    version = data.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{folder} has format {version}, and this everlite reads up to {FORMAT_VERSION}; upgrade everlite"
        )
    try:
        _require(version == FORMAT_VERSION, "it has no known format_version")
        if data.get("kind") == "speech":
            return records.build(SpeechManifest, data, "manifest")
        return records.build(Manifest, data, "manifest")
    except ValueError as error:
        raise Error(f"{path} is damaged ({error}); export the model again") from None
