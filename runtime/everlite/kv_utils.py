"""Drops tokens from caches of fixed size, in place, with the semantics of LiteRT-LM's utilities of the same names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from everlite.common import checks
from everlite.common.errors import Error
from everlite.format.layout import Rotary
from everlite.format.rotary import Angles

__all__ = [
    "delete_tokens_from_kv_cache",
    "delete_tokens_if_needed",
    "is_kv_cache_tensor",
    "should_delete_kv_cache_tokens",
]

_Buffers = Mapping[str, NDArray[Any]]
_Rotaries = Rotary | Sequence[Rotary | None] | None
_NAME = re.compile(r"cache_([kv])_(\d*)|(?<![a-z])([kv])_cache_(\d*)")
_TYPES = ("int8", "int16", "int32", "float16", "float32")


def is_kv_cache_tensor(name: str) -> bool:
    return isinstance(name, str) and name.startswith(("kv_cache_", "k_cache_", "v_cache_"))


def should_delete_kv_cache_tokens(current_step: int, start_position: int, context_size: int) -> bool:
    """Whether the cache is within one slot of full. `start_position` counts the tokens dropped so far."""
    step = checks.integer("current_step", current_step, 0)
    start = checks.integer("start_position", start_position, 0)
    context = checks.integer("context_size", context_size, 0)
    if start > step:
        raise Error(f"start_position ({start}) is over current_step ({step}): more tokens are dropped than were read")
    return context > 0 and step - start >= context - 1


def _kind(name: object) -> tuple[str, int | None]:
    """`k` or `v`, and the layer."""
    match = isinstance(name, str) and _NAME.search(name)
    if not match:
        raise Error(
            f"{name!r:.60} is not a key or value cache; such a name has cache_k_, cache_v_, k_cache_ or v_cache_"
        )
    kind = match[1] or match[3]
    layer = match[2] or match[4]
    if not layer:
        return kind, None
    return kind, int(layer)


def _rotary(rotary: _Rotaries, name: str, layer: int | None, slots: NDArray[Any]) -> Rotary | None:
    if isinstance(rotary, Sequence):
        if layer is None or layer >= len(rotary):
            raise Error(f"the {len(rotary)} rotary settings have none for {name}")
        rotary = rotary[layer]
    if rotary is not None and not isinstance(rotary, Rotary):
        raise Error("rotary must be an everlite.Rotary, or a list with one or None for each layer")
    if rotary and (slots.dtype.kind != "f" or 2 * len(rotary.frequencies) > slots.shape[-1]):
        raise Error(f"to be rotated, {name} must hold floats, and heads of at least {2 * len(rotary.frequencies)}")
    return rotary


def _shift(slots: NDArray[Any], keep: int, drop: int, rotary: Rotary | None) -> None:
    moved = slots[keep + drop :]
    if rotary:
        moved = Angles(rotary, len(slots)).advance(moved, -drop)
    slots[keep : len(slots) - drop] = moved
    slots[len(slots) - drop :] = 0


def delete_tokens_from_kv_cache(
    buffers: _Buffers,
    num_tokens_to_drop: int,
    init_tokens_to_retain: int,
    *,
    rotary: _Rotaries = None,
    axes: tuple[int, int] = (2, 3),
) -> None:
    """Moves later tokens down over the dropped ones, and zeroes the freed slots. On an error nothing has changed.

    rotary: the model's settings, or those of each layer. Moved keys are then turned back to their new positions.
    axes: the token axis of the keys, and of the values.
    """
    drop = checks.integer("num_tokens_to_drop", num_tokens_to_drop, 0)
    keep = checks.integer("init_tokens_to_retain", init_tokens_to_retain, 0)
    if not isinstance(buffers, Mapping) or not isinstance(axes, tuple | list) or len(axes) != 2:
        raise Error("buffers must map names to arrays, and axes must be a pair")
    checked = []
    addresses = set()
    for name, array in buffers.items():
        kind, layer = _kind(name)
        if not isinstance(array, np.ndarray) or array.dtype.name not in _TYPES or not array.flags.writeable:
            raise Error(f"{name} must be a writable NumPy array of {', '.join(_TYPES)}")
        axis = checks.integer(f"the token axis of {name}", axes[kind == "v"], 0, array.ndim - 1)
        if keep + drop > array.shape[axis]:
            raise Error(f"{name} has {array.shape[axis]} slots, too few to retain {keep} and drop {drop}")
        if array.size and array.ctypes.data in addresses:
            raise Error(f"{name} is the same array as another entry, and would be shifted twice")
        addresses.add(array.ctypes.data)
        slots = np.moveaxis(array, axis, 0)  # the last axis is then the channels
        key_rotary = None
        if kind == "k":
            key_rotary = _rotary(rotary, name, layer, slots)
        checked.append((slots, key_rotary))
    if drop:
        for slots, key_rotary in checked:
            _shift(slots, keep, drop, key_rotary)


def delete_tokens_if_needed(
    buffers: _Buffers,
    num_tokens_to_drop: int,
    init_tokens_to_retain: int,
    current_step: int,
    start_position: int,
    context_size: int,
    *,
    rotary: _Rotaries = None,
    axes: tuple[int, int] = (2, 3),
) -> tuple[bool, int]:
    """Drops once if it is time to. Returns whether it did, and the new `start_position`."""
    if not should_delete_kv_cache_tokens(current_step, start_position, context_size):
        return False, start_position
    delete_tokens_from_kv_cache(buffers, num_tokens_to_drop, init_tokens_to_retain, rotary=rotary, axes=axes)
    return True, start_position + num_tokens_to_drop
