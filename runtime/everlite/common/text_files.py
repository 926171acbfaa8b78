"""Reads text as people save it."""

import codecs
import os
from contextlib import suppress
from typing import BinaryIO

from everlite.common import checks
from everlite.common.errors import Error, file_errors

MAX_BYTES = 16 << 20
_MARKS = [  # UTF-32's little-endian mark begins with UTF-16's
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]


def _decode(data: bytes, codec: str, name: object) -> str:
    try:
        return data.decode(codec)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(f"{name} is not UTF-8 (line {line}); save it as UTF-8") from None


def decode_utf8(data: bytes, name: object) -> str:
    """For a file that programs write, such as a template or a tokenizer."""
    return _decode(data, "utf-8-sig", name)


def _read_bytes(file: BinaryIO, name: object) -> bytes:
    data = None
    with file_errors(f"read {name}"), suppress(AttributeError, TypeError, ValueError):
        data = file.read(MAX_BYTES + 1)
    if not isinstance(data, bytes | bytearray):
        raise Error(f"read_text takes a path, or a file that is open in binary mode, not {file!r:.60}")
    if len(data) > MAX_BYTES:
        raise Error(f"{name} is over the limit of {MAX_BYTES >> 20} MB; give a part of it")
    return data


def read_text(file: str | os.PathLike[str] | BinaryIO) -> str:
    """UTF-8, or any Unicode encoding that has a byte-order mark. Every kind of line end becomes a newline."""
    if isinstance(file, str | os.PathLike):
        with file_errors(f"read {file}"), checks.path("file", file).open("rb") as opened:
            return read_text(opened)
    name = getattr(file, "name", "the input")
    data = _read_bytes(file, name)
    codec = next((codec for marks, codec in _MARKS if data.startswith(marks)), "utf-8-sig")
    text = _decode(data, codec, name)
    if "\0" in text:
        raise Error(f"{name} holds zero bytes, so it is not plain text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
