"""Unpacks `.litertlm` and `.task` files into a folder, under the names that a bundle uses."""

import shutil
import struct
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from everlite.common.errors import Error, extra, first_line
from everlite.common.files import MOST_BYTES
from everlite.format.manifest import EMBEDDER, GRAPH, PIECES, TOKENIZER

MISREADS = struct.error, ValueError, TypeError, IndexError, AttributeError, OverflowError  # of a damaged flatbuffer
ROTARY_KEY = "everlite_cache"  # a CacheLayout, in the system metadata of the files that we write
TEMPLATE_KEY = "everlite_chat_template"  # the name of their section that has the checkpoint's own template
_MODELS = {"tf_lite_prefill_decode": GRAPH, "tf_lite_embedder": EMBEDDER}
_TASK_ENTRIES = {name.upper(): file for name, file in _MODELS.items()} | {"TOKENIZER_MODEL": PIECES}
_TFLITE, _PIECES, _LLM_METADATA, _TOKENIZER, _WEIGHTS, _EXECUTOR_METADATA = 3, 4, 5, 6, 7, 9
_GENERIC = 1
_MOST_ENTRIES, _STRING = 1024, 9


@dataclass
class Metadata:
    llm: bytes = b""  # protocol buffers, unparsed
    executor: bytes = b""
    parameters: bytes = b""  # of a .task
    template: str = ""
    system: dict[str, str] = field(default_factory=dict)


def _strings(count: int, pair_at: Any, schema: Any) -> dict[str, str]:
    if count > _MOST_ENTRIES:
        raise ValueError("it has too many items")
    result = {}
    for pair in map(pair_at, range(count)):
        if pair.ValueType() == _STRING:
            (value := schema.StringValue()).Init(pair.Value().Bytes, pair.Value().Pos)
            result[pair.Key().decode()] = value.Value().decode()
    return result


def _small(file: BinaryIO, size: int) -> bytes:
    if not 0 <= size <= MOST_BYTES or len(data := file.read(size)) < size:
        raise ValueError("a part of it has an impossible size")
    return data


def _litertlm(file: BinaryIO, size: int, folder: Path) -> Metadata:
    schema = extra("litert_lm_builder.litertlm_header_schema_py_generated", "litertlm")
    _, major, _, _, _, header_end = struct.unpack("<8s4IQ", file.read(32))
    if major != 1:
        raise Error(f"it has container version {major}, and this everlite reads version 1")
    header = schema.LiteRTLMMetaData.GetRootAs(_small(file, header_end - 32), 0)
    system, sections = header.SystemMetadata(), header.SectionMetadata()
    metadata = Metadata(system=_strings(system.EntriesLength(), system.Entries, schema) if system else {})
    for section in map(sections.Objects, range(min(sections.ObjectsLength(), _MOST_ENTRIES))):
        kind, start, end = section.DataType(), section.BeginOffset(), section.EndOffset()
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
            with (folder / _MODELS[model]).open("wb") as out:
                for at in range(start, end, 1 << 22):
                    out.write(file.read(min(1 << 22, end - at)))
        elif kind == _PIECES:
            (folder / PIECES).write_bytes(_small(file, end - start))
        elif kind == _TOKENIZER:
            text = (inflater := zlib.decompressobj()).decompress(_small(file, end - start)[8:], MOST_BYTES)
            if not inflater.eof:
                raise ValueError("its tokenizer is cut short, or too large")
            (folder / TOKENIZER).write_bytes(text)
        elif kind == _LLM_METADATA:
            metadata.llm = _small(file, end - start)
        elif kind == _EXECUTOR_METADATA:
            metadata.executor = _small(file, end - start)
        elif kind == _GENERIC and items.get("name") == TEMPLATE_KEY:
            metadata.template = _small(file, end - start).decode()
    return metadata


def _task(file: BinaryIO, size: int, folder: Path) -> Metadata:
    with zipfile.ZipFile(file) as archive:
        entries = {
            entry.filename: entry for entry in archive.infolist() if entry.filename in [*_TASK_ENTRIES, "METADATA"]
        }
        if sum(entry.file_size for entry in entries.values()) > 4 * size + MOST_BYTES:
            raise ValueError("it unpacks to far more than its own size")
        for name in entries.keys() & _TASK_ENTRIES:
            with archive.open(name) as source, (folder / _TASK_ENTRIES[name]).open("wb") as out:
                shutil.copyfileobj(source, out)
        if "METADATA" not in entries:
            return Metadata()
        parameters = archive.read("METADATA")
        if not parameters:
            raise ValueError("its metadata is empty")
        return Metadata(parameters=parameters)


def unpack(path: Path, folder: Path) -> Metadata:
    """The kind of file is told by its content. Errors speak of it as "it"."""
    with path.open("rb") as file:
        head, size, _ = file.read(8), path.stat().st_size, file.seek(0)
        if head[4:] == b"TFL3":
            shutil.copyfile(path, folder / GRAPH)
            return Metadata()
        if head != b"LITERTLM" and b"PK" not in head:
            raise Error("it is not a .litertlm, .task or .tflite file")
        try:
            metadata = (_litertlm if head == b"LITERTLM" else _task)(file, size, folder)
        except (zlib.error, zipfile.BadZipFile, EOFError, RuntimeError, *MISREADS) as error:
            raise Error(f"it is damaged ({first_line(error)}); download it again") from None
    if not (folder / GRAPH).exists():
        raise Error("it has no text model (prefill and decode)")
    return metadata
