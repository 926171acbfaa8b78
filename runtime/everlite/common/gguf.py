"""Reads what a GGUF file says of the checkpoint that it was made from. Its weights are never read."""

import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_MAGIC = b"GGUF"
_STRING = 8
_ARRAY = 9
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}  # by type
_MOST_STRING_BYTES = 1 << 16
_MOST_ITEMS = 256  # keys, or items of an array; the `general` keys come first, and are few


def is_gguf(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_MAGIC)) == _MAGIC
    return False


def general_strings(path: Path) -> dict[str, str]:
    """Such as `general.name`. A damaged header gives those before the damage."""
    found = {}
    with suppress(OSError, ValueError, KeyError, struct.error), path.open("rb") as file:
        _magic, _version, _tensors, count = _unpack(file, "<IIQQ")
        for _ in range(min(count, _MOST_ITEMS)):
            key = _string(file)
            if not key.startswith("general."):
                break
            (kind,) = _unpack(file, "<I")
            if kind == _STRING:
                found[key] = _string(file)
            else:
                _skip(file, kind)
    return found


def _unpack(file: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _string(file: BinaryIO) -> str:
    (length,) = _unpack(file, "<Q")
    if length > _MOST_STRING_BYTES:
        raise ValueError("too long a string")
    (content,) = struct.unpack(f"{length}s", file.read(length))
    return bytes(content).decode()


def _skip(file: BinaryIO, kind: int) -> None:
    count = 1
    if kind == _ARRAY:
        kind, count = _unpack(file, "<IQ")
    if count > _MOST_ITEMS:
        raise ValueError("too long an array")
    for _ in range(count):
        if kind == _STRING:
            _string(file)
        else:
            file.seek(_SCALAR_BYTES[kind], os.SEEK_CUR)
