"""The part of a manifest that describes steps and caches: their shapes, rotations and windows."""

import numbers
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from everlite.common import checks
from everlite.common.records import require

DRAFTER = "draft_"  # begins the names of a drafter's inputs and outputs
MAX_BLOCK = 64
MASK_VALUE = -1e30  # added to the score of a hidden token; finite, so that no sum of masks is NaN
_MOST_ROTARY = 1e3  # frequencies and factors in use are near 1 or below it; huge ones would turn keys into NaN
SMALLEST_SCALE = 1e-30  # added to the largest magnitude of a row of an int8 cache, which is its scale
_INCOMPLETE = "the rotary frequencies are incomplete"
_OUT_OF_RANGE = "a rotary frequency or factor is out of range"


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


def _require_frequencies(name: str, value: Any) -> None:
    try:
        frequencies = np.asarray(value)
    except (ValueError, TypeError):
        frequencies = np.asarray(None)
    is_list = frequencies.ndim == 1 and frequencies.dtype.kind in "iuf"
    require(is_list, f"rotary {name} must be a list of numbers, not {value!r:.40}")
    require(len(frequencies) > 0, _INCOMPLETE)
    require(bool((np.abs(frequencies) <= _MOST_ROTARY).all()), _OUT_OF_RANGE)


@dataclass(frozen=True)
class Rotary:
    """Channels i and i + len(frequencies) of a head turn together, by position * frequencies[i] radians."""

    frequencies: list[float]
    factor: float = 1.0  # multiplies cosine and sine (YaRN, LongRoPE)
    long_after: int | None = None  # a context above this uses `long_frequencies` throughout
    long_frequencies: list[float] | None = None

    def __post_init__(self) -> None:
        _require_frequencies("frequencies", self.frequencies)
        require(_is_number(self.factor), f"a rotary factor must be a number, not {self.factor!r:.40}")
        require(0 < self.factor <= _MOST_ROTARY, _OUT_OF_RANGE)
        if self.long_after is not None:
            require(_is_number(self.long_after), f"long_after must be a number, not {self.long_after!r:.40}")
            _require_frequencies("long_frequencies", self.long_frequencies)
            assert self.long_frequencies is not None
            require(len(self.long_frequencies) == len(self.frequencies), _INCOMPLETE)

    @classmethod
    def from_base(cls, base: float, channels: int) -> "Rotary":
        """Plain RoPE: `base` is a config's rope_theta, and `channels` the head size, or the part of it that turns."""
        base = checks.number("base", base, 1, 1e30)
        channels = checks.integer("channels", channels, 2, 4096)
        return cls([base ** (-2 * index / channels) for index in range(channels // 2)])


@dataclass(frozen=True)
class Layer:
    rotary: int | None  # index into the layout's rotaries
    window: int | None  # a sliding layer sees this many tokens, the current one included
    heads: int | None = None  # format 2: where these two are not the layout's
    head_size: int | None = None


class Form(NamedTuple):
    """Layers of one form share a state: one mask, and one number of slots."""

    window: int | None
    heads: int
    head_size: int


@dataclass(frozen=True)
class CacheLayout:
    dtype: Literal["float32", "int8"]
    heads: int
    head_size: int
    layers: list[Layer]
    rotaries: list[Rotary]

    def __post_init__(self) -> None:
        require(bool(self.layers), "the cache has no layers")
        for layer, form in zip(self.layers, self.forms, strict=True):
            require(0 < form.heads <= 1024, "heads is out of range")
            require(0 < form.head_size <= 4096, "head_size is out of range")
            require(layer.window is None or layer.window > 0, "a layer's window is empty")
            if layer.rotary is not None:
                require(0 <= layer.rotary < len(self.rotaries), "a layer's rotary is missing")
                channels = 2 * len(self.rotaries[layer.rotary].frequencies)
                require(channels <= form.head_size, "too many rotary frequencies")

    @property
    def forms(self) -> list[Form]:
        """Of each layer."""
        return [Form(own.window, own.heads or self.heads, own.head_size or self.head_size) for own in self.layers]

    @property
    def is_uniform(self) -> bool:
        """Whether all layers have the layout's heads."""
        return not any(layer.heads or layer.head_size for layer in self.layers)

    @property
    def by_layer(self) -> list[Rotary | None]:
        return [None if layer.rotary is None else self.rotaries[layer.rotary] for layer in self.layers]

    @property
    def layers_by_form(self) -> dict[Form, list[int]]:
        """One entry for each state, in their order."""
        by_form: dict[Form, list[int]] = {}
        for index, form in enumerate(self.forms):
            by_form.setdefault(form, []).append(index)
        return by_form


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
        require(2 <= self.block <= MAX_BLOCK, "the drafter's block is out of range")
        require(0 <= self.selector_rank <= 4096, "the selector's rank is out of range")
        require(0 <= self.selector_top_k <= self.vocabulary, "the selector's top_k is out of range")
        require(self.selector_top_k > 0 or not self.selector_rank, "the selector has no candidates")

    def is_causal(self, window: int | None) -> bool:
        """Of the layers that have that window."""
        return bool(window) if self.causal is None else self.causal


@dataclass(frozen=True)
class Signature:
    """The shape of a step. None marks the axis that is chosen at run time."""

    sessions: int | None
    rows: int | None  # of each session
