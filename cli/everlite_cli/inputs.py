"""Reads text as people save it."""

import codecs
import sys
from pathlib import Path
from typing import BinaryIO

import everlite

MAX_BYTES = 16 << 20
_MARKS = [  # UTF-32's little-endian mark begins with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]


def _read(file: BinaryIO, name: str) -> str:
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise everlite.Error(f"{name} is over the limit of {MAX_BYTES >> 20} MB; give a part of it")
    try:
        text = data.decode(next((codec for marks, codec in _MARKS if data.startswith(marks)), "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise everlite.Error(f"{name} is not UTF-8 (line {line}); save it as UTF-8") from None
    if "\0" in text:
        raise everlite.Error(f"{name} holds zero bytes, so it is not plain text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str) -> str:
    """A file, or standard input for `-`."""
    if path == "-":
        return _read(sys.stdin.buffer, "standard input") if sys.stdin else ""
    try:
        with Path(path).open("rb") as file:
            return _read(file, path)
    except OSError as error:
        raise everlite.Error(f"cannot read {path}: {error.strerror}") from None
