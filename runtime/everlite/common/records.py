"""Reads JSON into dataclasses, checking every type on the way."""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path
from typing import Any, Literal, TypeVar

from everlite.common import files
from everlite.common.errors import Error, first_line

T = TypeVar("T")

_MOST_BYTES = 64 << 20


def read_json(path: Path) -> dict[str, Any]:
    """A file holding one JSON object, in any Unicode encoding, with or without a byte-order mark."""
    return parse_json(files.read_whole(path, _MOST_BYTES), str(path))


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Error(f"{what} is not valid JSON: {first_line(error)}") from None
    if not isinstance(value, dict):
        raise Error(f"{what} must hold a JSON object")
    return value


def require(holds: bool, complaint: str) -> None:
    """For a record's own checks, which fail as a wrong type does."""
    if not holds:
        raise ValueError(complaint)


def build(kind: type[T], value: object, where: str) -> T:
    """Raises ValueError naming the field that is wrong. Fields that `kind` lacks are ignored."""
    return typing.cast(T, _build(kind, value, where))


def _build(kind: Any, value: object, where: str) -> object:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _build(arguments[0], value, where)
    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        return [_build(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _build(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = [f for f in dataclasses.fields(kind) if f.name in value or f.default is dataclasses.MISSING]
        return kind(**{f.name: _build(f.type, value.get(f.name), f"{where}.{f.name}") for f in fields})
    if kind is float and isinstance(value, int | float) and type(value) is not bool and abs(value) < 1e300:
        return float(value)
    if type(value) is kind and not (isinstance(value, float) and not math.isfinite(value)):
        return value
    raise ValueError(f"{where} is missing" if value is None else f"{where} cannot be {value!r:.40}")
