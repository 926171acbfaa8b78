"""Rotary frequencies from `config.json`, in its old spelling (rope_theta, rope_scaling) or its new one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from everlite import Error
from everlite.common.arrays import Array
from everlite.format.layout import Rotary
from everlite_export._checkpoint.config import Config


@dataclass(frozen=True)
class _Base:
    options: Config
    frequencies: Array  # before scaling
    max_position: int  # the model's longest context

    @property
    def original(self) -> int:
        """The context that the model was first trained with."""
        return self.options.integer("original_max_position_embeddings", self.max_position, low=2)

    @property
    def factor(self) -> float:
        return self.options.number("factor", self.max_position / self.original)

    def blend(self, slowed: Array) -> list[float]:
        """`slowed` runs from 0, for a frequency that stays, to 1, for one that is divided by the factor."""
        slowed = slowed.clip(0, 1)
        return list((self.frequencies * (1 - slowed + slowed / self.factor)).tolist())


def _default(base: _Base) -> Rotary:
    return Rotary(base.frequencies.tolist())


def _linear(base: _Base) -> Rotary:
    return Rotary((base.frequencies / base.options.number("factor")).tolist())


def _dynamic(base: _Base) -> Rotary:
    """The frequencies change only beyond the model's limit, and no context may be that long."""
    base.options.number("factor")
    return _default(base)


def _llama3(base: _Base) -> Rotary:
    low = base.options.number("low_freq_factor")
    high = base.options.number("high_freq_factor")
    turns = base.original * base.frequencies / (2 * math.pi)  # within the original context
    return Rotary(base.blend((high - turns) / max(high - low, 1e-9)))


def _yarn(base: _Base) -> Rotary:
    options = base.options
    half = len(base.frequencies)

    def channel(turns: float) -> float:  # the pair that turns this often within the original context
        return half * math.log(base.original / (2 * math.pi * turns), options.number("rope_theta"))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, base.factor))

    first = channel(options.number("beta_fast", 32))
    last = channel(options.number("beta_slow", 1))
    if options.flag("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * half - 1)
    mscale = options.optional_number("mscale")
    mscale_all_dim = options.optional_number("mscale_all_dim")
    attention_factor = gain(1)
    if mscale and mscale_all_dim:
        attention_factor = gain(mscale) / gain(mscale_all_dim)
    frequencies = base.blend((np.arange(half) - first) / (last - first or 1e-3))
    return Rotary(frequencies, options.number("attention_factor", attention_factor))


def _longrope(base: _Base) -> Rotary:
    options = base.options
    stretch = max(1, base.factor)
    attention_factor = options.number("attention_factor", math.sqrt(1 + math.log(stretch, base.original)))

    def divided(key: str) -> list[float]:
        values = options.each(key, len(base.frequencies))
        divisors = [Config({key: value}, options.where).number(key) for value in values]
        return list((base.frequencies / divisors).tolist())

    return Rotary(divided("short_factor"), attention_factor, base.original, divided("long_factor"))


def _proportional(base: _Base) -> Rotary:
    """The channels pair as in a whole head, but only the fastest pairs turn."""
    turning = int(base.options.number("partial_rotary_factor", 1) * len(base.frequencies))
    frequencies = base.frequencies * (np.arange(len(base.frequencies)) < turning)
    return Rotary((frequencies / base.options.number("factor", 1)).tolist())


_TYPES: dict[str, Callable[[_Base], Rotary]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def rotary_from_options(options: Config, head_dim: int, max_position: int, partial: bool = False) -> Rotary:
    """`options` is in the new spelling. `partial` says that the family can leave part of a head unrotated."""
    key = "partial_rotary_factor"
    rope_type = options.choice("rope_type", _TYPES, options.get("type", "default"))
    size = head_dim
    if rope_type != "proportional":
        size = int(head_dim * (options.number(key, 1) if partial else options.choice(key, [1], 1)))
    if size % 2 or not 0 < size <= head_dim:
        raise Error(f"rotary positions need an even head size, and this model would rotate {size} of {head_dim}")
    if options.number("rope_theta") <= 1:
        raise options.refuse("rope_theta", "a number above 1")
    base = _Base(options, options.number("rope_theta") ** (-np.arange(0, size, 2) / size), max_position)
    try:
        with np.errstate(all="ignore"):  # `Rotary` refuses whatever has overflowed
            rotary = _TYPES[rope_type](base)
    except (ValueError, OverflowError):
        raise Error(f"{options.where} has rotary settings that are out of range") from None
    options.get("original_max_position_embeddings")  # means nothing to the types that did not read it
    options.require_all_read()
    return rotary


def rotaries_by_type(
    config: Config, defaults: Mapping[str, Mapping[str, object]], head_dims: Mapping[str, int], max_position: int
) -> dict[str, Rotary]:
    """For a `rope_parameters` that has a section for each type of layer."""
    by_type = config.section("rope_parameters")
    rotaries = {}
    for layer_type, usual in defaults.items():
        options = by_type.section(layer_type)
        options.values = dict(options.values or usual)
        if options.get("rope_type", "default") == "default":
            options.values.pop("partial_rotary_factor", None)  # transformers rotates the whole head all the same
        rotaries[layer_type] = rotary_from_options(options, head_dims[layer_type], max_position)
    by_type.require_all_read()
    return rotaries


def rotary_options(config: Config, theta: float = 1e4) -> Config:
    """A config's rotary options in the new spelling. `theta` is the family's default base."""
    options = config.section("rope_parameters")
    old_spelling = config.section("rope_scaling")
    if old_spelling.values:
        options = old_spelling
    outer = {
        "rope_theta": config.get("rope_theta", theta),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    }
    options.values = outer | options.values
    original = config.get("original_max_position_embeddings")
    if original:
        options.values["original_max_position_embeddings"] = original
    return options


def rotary(
    config: Config,
    head_dim: int,
    max_position: int,
    theta: float = 1e4,
    partial: bool = False,
    aliases: Mapping[str, str] | None = None,
) -> Rotary:
    """`aliases` are the family's older names for types of scaling."""
    options = rotary_options(config, theta)
    name = str(options.get("rope_type", options.get("type")))
    if aliases and name in aliases:
        options.values["rope_type"] = aliases[name]
    return rotary_from_options(options, head_dim, max_position, partial)
