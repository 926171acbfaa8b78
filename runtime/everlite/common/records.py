"""Reads JSON into dataclasses, whose types msgspec checks."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from everlite.common import files
from everlite.common.errors import Error, InvalidValueError, first_line

T = TypeVar("T")

_MOST_BYTES = 64 << 20


def read_json(path: Path) -> dict[str, Any]:
    """A file holding one JSON object, in any Unicode encoding, with or without a byte-order mark."""
    return parse_json(files.read_whole(path, _MOST_BYTES), str(path))


def read_optional_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    return read_json(path)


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
        raise InvalidValueError(complaint)


def build(kind: type[T], value: object, where: str) -> T:
    """Raises InvalidValueError naming the field that is wrong. Fields that `kind` lacks are ignored."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:  # JSON can spell half of a surrogate pair
        complaint, _, path = first_line(error).partition(" - at `$")
        raise InvalidValueError(f"{where}{path.rstrip('`')}: {complaint}") from None
