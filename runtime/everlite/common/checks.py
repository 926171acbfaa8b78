"""Checks on the arguments of public functions."""

import math
import numbers
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from everlite.common.errors import Error


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    limit = math.inf
    span = f"of at least {low}"
    if high is not None:
        limit = high
        span = f"from {low} to {high}"
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and low <= value <= limit:
        return int(value)
    raise Error(f"{name} must be a whole number {span}, not {value!r:.40}")


def number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value <= high and not value < low:
        return float(value)
    raise Error(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}")


def path(name: str, value: object) -> Path:
    """A string or a path object that the system could have a file for."""
    if isinstance(value, str | os.PathLike):
        with suppress(TypeError, UnicodeEncodeError):
            if b"\0" not in os.fsencode(value):
                return Path(value)
    raise Error(f"{name} must be a path, not {value!r:.40}")


def nesting(name: str, value: object, most: int) -> None:
    level = [value]
    for _ in range(most + 1):
        # Each once, or one that holds itself twice would double at every level.
        containers = {id(item): item for item in level if isinstance(item, Mapping | list | tuple)}.values()
        if not containers:
            return
        level = []
        for container in containers:
            level += container.values() if isinstance(container, Mapping) else container
    raise Error(f"{name} is nested more than {most} deep, which is the limit")


def token_ids(ids: object, vocabulary: int) -> list[int]:
    """Any flat sequence of integers, as a list."""
    try:
        array = np.asarray(ids)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise Error(f"token ids must be a flat list of whole numbers from 0 to {vocabulary - 1}, not {ids!r:.40}")
    outside = array[(array < 0) | (array >= vocabulary)]
    if len(outside):
        raise Error(f"token id {outside[0]} is out of range; this model's ids run from 0 to {vocabulary - 1}")
    return list(array.tolist())
