"""Unpacks `.litertlm` and `.task` files into a folder, under the names that a bundle uses."""

import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from everlite.common.errors import Error, extra, first_line
from everlite.common.files import MOST_BYTES
from everlite.common.text_files import decode_utf8
from everlite.format.manifest import EMBEDDER, GRAPH, PER_LAYER_EMBEDDER, PIECES, TOKENIZER

MISREADS = struct.error, ValueError, TypeError, IndexError, AttributeError, OverflowError  # of a damaged flatbuffer
ROTARY_KEY = "everlite_cache"  # a CacheLayout, in the system metadata of the files that we write
TEMPLATE_KEY = "everlite_chat_template"  # the name of their section that has the checkpoint's own template
# Any other model, such as an encoder of images or audio, is skipped.
_MODELS = {
    "tf_lite_prefill_decode": GRAPH,
    "tf_lite_embedder": EMBEDDER,
    "tf_lite_per_layer_embedder": PER_LAYER_EMBEDDER,
}
_TASK_ENTRIES = {name.upper(): file for name, file in _MODELS.items()} | {"TOKENIZER_MODEL": PIECES}
_TASK_METADATA = "METADATA"
_MOST_ENTRIES = 1024
_BLOCK_BYTES = 1 << 22
_PREAMBLE = struct.Struct("<8s4IQ")  # the magic, three parts of a version, padding, and where the header ends
_STRING_VALUE = 9

# The kinds of a .litertlm's sections.
_GENERIC = 1
_TFLITE = 3
_PIECES = 4
_LLM_METADATA = 5
_TOKENIZER = 6
_WEIGHTS = 7
_EXECUTOR_METADATA = 9


@dataclass
class Metadata:
    llm: bytes = b""  # protocol buffers, unparsed
    executor: bytes = b""
    parameters: bytes = b""  # of a .task
    template: str = ""
    system: dict[str, str] = field(default_factory=dict)


def entries(count: int, most: int, what: str) -> range:
    """The indices of a list in a file, which is refused if it is too long."""
    if count > most:
        raise Error(f"it has {count:,} {what}, and the limit is {most:,}")
    return range(count)


def _strings(count: int, pair_at: Any, schema: Any) -> dict[str, str]:
    result = {}
    for pair in map(pair_at, entries(count, _MOST_ENTRIES, "items of metadata")):
        if pair.ValueType() == _STRING_VALUE:
            value = schema.StringValue()
            value.Init(pair.Value().Bytes, pair.Value().Pos)
            result[pair.Key().decode()] = value.Value().decode()
    return result


def _small(file: BinaryIO, size: int) -> bytes:
    if 0 <= size <= MOST_BYTES:
        data = file.read(size)
        if len(data) == size:
            return data
    raise ValueError("a part of it has an impossible size")


def _copy(file: BinaryIO, size: int, target: Path) -> None:
    with target.open("wb") as out:
        for done in range(0, size, _BLOCK_BYTES):
            out.write(_small(file, min(_BLOCK_BYTES, size - done)))


def _inflated(section: bytes) -> bytes:
    inflater = zlib.decompressobj()
    text = inflater.decompress(section[8:], MOST_BYTES)  # after its length
    if not inflater.eof:
        raise ValueError("its tokenizer is cut short, or too large")
    return text


def _litertlm(file: BinaryIO, size: int, folder: Path) -> Metadata:
    schema = extra("litert_lm_builder.litertlm_header_schema_py_generated", "litertlm")
    _, major, _, _, _, header_end = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
    if major != 1:
        raise Error(f"it has container version {major}, and this everlite reads version 1")
    header = schema.LiteRTLMMetaData.GetRootAs(_small(file, header_end - _PREAMBLE.size), 0)
    metadata = Metadata()
    system = header.SystemMetadata()
    if system:
        metadata.system = _strings(system.EntriesLength(), system.Entries, schema)
    sections = header.SectionMetadata()
    for section in map(sections.Objects, entries(sections.ObjectsLength(), _MOST_ENTRIES, "sections")):
        kind = section.DataType()
        start = section.BeginOffset()
        end = section.EndOffset()
        if not header_end <= start <= end <= size:
            raise ValueError(f"a section ends at byte {end:,} of {size:,}")
        items = _strings(section.ItemsLength(), section.Items, schema)
        model = items.get("model_type", "tf_lite_prefill_decode").lower()
        file.seek(start)
        if model not in _MODELS:
            continue
        if kind == _WEIGHTS:
            raise Error("it keeps its weights in a section of their own, which is not supported")
        if kind == _TFLITE:
            _copy(file, end - start, folder / _MODELS[model])
        elif kind == _PIECES:
            (folder / PIECES).write_bytes(_small(file, end - start))
        elif kind == _TOKENIZER:
            (folder / TOKENIZER).write_bytes(_inflated(_small(file, end - start)))
        elif kind == _LLM_METADATA:
            metadata.llm = _small(file, end - start)
        elif kind == _EXECUTOR_METADATA:
            metadata.executor = _small(file, end - start)
        elif kind == _GENERIC and items.get("name") == TEMPLATE_KEY:
            metadata.template = decode_utf8(_small(file, end - start), "its chat template")
    return metadata


def _task(file: BinaryIO, size: int, folder: Path) -> Metadata:
    with zipfile.ZipFile(file) as archive:
        names = {*_TASK_ENTRIES, _TASK_METADATA}.intersection(archive.namelist())
        if sum(archive.getinfo(name).file_size for name in names) > 4 * size + MOST_BYTES:
            raise ValueError("it unpacks to far more than its own size")
        for name in names - {_TASK_METADATA}:
            with archive.open(name) as source, (folder / _TASK_ENTRIES[name]).open("wb") as out:
                shutil.copyfileobj(source, out)
        if _TASK_METADATA not in names:
            return Metadata()
        parameters = archive.read(_TASK_METADATA)
        if not parameters:
            raise ValueError("its metadata is empty")
        return Metadata(parameters=parameters)


def _tflite(file: BinaryIO, size: int, folder: Path) -> Metadata:
    _copy(file, size, folder / GRAPH)
    return Metadata()


def reader_of(path: Path) -> Callable[[BinaryIO, int, Path], Metadata]:
    """The kind of file is told by its first bytes. Errors speak of it as "it"."""
    with path.open("rb") as file:
        head = file.read(_PREAMBLE.size)
    if head[4:8] == b"TFL3":
        return _tflite
    if head[:8] == b"LITERTLM":
        if int.from_bytes(head[-8:], "little") > MOST_BYTES:
            raise Error("it is damaged (its header has an impossible size); download it again")
        return _litertlm
    if b"PK" in head[:8]:
        return _task
    raise Error("it is not a .litertlm, .task or .tflite file")


def unpack(path: Path, folder: Path) -> Metadata:
    read = reader_of(path)
    with path.open("rb") as file:
        try:
            metadata = read(file, os.fstat(file.fileno()).st_size, folder)
        except (zlib.error, zipfile.BadZipFile, EOFError, RuntimeError, *MISREADS) as error:
            raise Error(f"it is damaged ({first_line(error)}); download it again") from None
    if not (folder / GRAPH).exists():
        raise Error("it has no text model (prefill and decode)")
    return metadata
