"""Rotary frequencies from `config.json`, in its old spelling (rope_theta, rope_scaling) or its new one."""

import math
from collections.abc import Callable

import numpy as np

from everlite import Error
from everlite._store.manifest import Rotary
from everlite_export._checkpoint.config import Config
from everlite_export._tflite.graph import Array


def _unscaled(rope: Config, frequencies: Array, limit: int) -> Rotary:
    return Rotary(frequencies.tolist())


_TYPES: dict[str, Callable[[Config, Array, int], Rotary]] = {"default": _unscaled}


def rotary(config: Config, head_size: int, limit: int, theta: float = 1e4) -> Rotary:
    """`limit` is the model's longest context, and `theta` the family's default base."""
    new, old = config.section("rope_parameters"), config.section("rope_scaling")
    rope = old if old.values else new
    rope.values = {"rope_theta": config.number("rope_theta", theta), **rope.values}
    if head_size % 2:
        raise Error(f"rotary positions need an even head size, and this model's is {head_size}")
    frequencies = math.pow(rope.number("rope_theta"), -2 / head_size) ** np.arange(head_size // 2)
    result = _TYPES[rope.choice("rope_type", _TYPES, rope.get("type", "default"))](rope, frequencies, limit)
    rope.require_all_read()
    return result
