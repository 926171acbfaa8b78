"""Saved sessions: safetensors files with one JSON header in their metadata. docs/sessions.md gives the format."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy

from everlite.common import files, records
from everlite.common.arrays import Array
from everlite.common.errors import Error, NewerFormatError, file_errors, first_line
from everlite.format.states import Progress

FORMAT_VERSION = 2  # the newest that is read; it adds pins, and the tensors of recurrent layers
SNAPSHOT = "snapshot_"  # begins the names of the snapshot's tensors
_KEY = "everlite_session"


@dataclass(frozen=True)
class Pin:
    """The start of a conversation that is kept as attention sinks. A template may spell a chat anew at each turn."""

    tokens: int
    messages: int  # after any system prompt
    text: str  # that was fed after those, and so begins the next message


@dataclass(frozen=True)
class Header:
    format_version: int
    model: str
    graph_sha256: str
    context: int
    keep: int  # the model's setting
    drop: int
    chat_keep: int | None  # what a chat keeps instead
    progress: Progress
    bookmark: int | None  # where the last answer of a chat starts
    snapshot: Progress | None  # of the state there, if its slots have been overwritten since
    messages: str  # JSON
    chat_length: int | None = None  # tokens that the messages account for; None is all, if there are any
    pin: Pin | None = None  # format 2
    tokenizer_sha256: str | None = None  # two checkpoint folders may have one name

    @property
    def source(self) -> str:
        """The checkpoint's name. `model` has the type of the weights after it."""
        return self.model.rpartition(" (")[0]


def digest(header: str, arrays: Mapping[str, Array]) -> str:
    sha256 = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        sha256.update(arrays[name].reshape(-1).data)
    return sha256.hexdigest()


def _is_replaceable(path: Path) -> bool:
    """Whether it is empty, or a saved session."""
    if not path.is_file():
        return False
    if not path.stat().st_size:
        return True
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def write(file: Path, header: Header, arrays: dict[str, Array]) -> None:
    text = json.dumps(dataclasses.asdict(header))
    data = safetensors.numpy.save(arrays, {_KEY: text, "sha256": digest(text, arrays)})
    path = Path(os.path.realpath(file))
    with file_errors(f"write {file}"):
        if path.exists() and not _is_replaceable(path):
            raise Error(f"{file} is something other than a saved session; choose another name, or remove it")
        with files.replacing(path) as temporary:
            temporary.touch(0o600)  # it holds the conversation
            temporary.write_bytes(data)


@contextmanager
def damage_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise Error(f"{file} is damaged, or is not a saved session ({first_line(error)})") from None


def read(file: Path) -> tuple[Header, dict[str, Array]]:
    with damage_errors(file), file_errors(f"read {file}"), safetensors.safe_open(file, "numpy") as opened:
        metadata = opened.metadata() or {}
        if _KEY not in metadata:
            raise Error(f"{file} is not a saved session")
        fields = records.parse_json(metadata[_KEY], f"the header of {file}")
        version = fields.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{file} has format {version}, and this everlite reads up to {FORMAT_VERSION}; upgrade"
            )
        arrays = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (not a dict)
        if digest(metadata[_KEY], arrays) != metadata.get("sha256"):
            raise ValueError("its checksum does not match")
        return records.build(Header, fields, "header"), arrays
