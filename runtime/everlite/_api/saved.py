"""Saved sessions: safetensors files with one JSON header in their metadata. docs/sessions.md gives the format."""

import dataclasses
import hashlib
import json
import os
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from everlite._engine.cache import Cache, Progress
from everlite._engine.eviction import Rule
from everlite.common import checks, files, records
from everlite.common.arrays import Array
from everlite.common.errors import Error, NewerFormatError, file_errors, first_line
from everlite.format.bundle import PathLike
from everlite.format.manifest import GRAPH
from everlite.text.template import Message, checked_messages

if TYPE_CHECKING:
    from everlite._api.model import Model

FORMAT_VERSION = 1
_KEY, _SNAPSHOT = "everlite_session", "snapshot_"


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


State = tuple[Header, dict[str, Array]]


def _digest(header: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).data)
    return digest.hexdigest()


def capture(model: "Model", cache: Cache, messages: Sequence[Message]) -> State:
    """Copies the state, so that steps can go on while it is written."""
    try:
        history = json.dumps([dict(message) for message in messages])
    except (TypeError, ValueError) as error:
        raise Error(f"the chat's messages cannot be saved: {first_line(error)}") from None
    arrays = {"tokens": np.array(cache.tokens, np.int32)}
    for prefix, part in [("", cache), (_SNAPSHOT, cache.snapshot)]:
        if part:
            part.bring_back()
            arrays |= {prefix + name: view.copy() for name, view in part.arrays().items()}
    header = Header(
        format_version=FORMAT_VERSION,
        model=f"{model._manifest.source} ({model._manifest.options.get('weights')})",
        graph_sha256=model._manifest.files[GRAPH].sha256,
        context=model.context,
        keep=model.keep,
        drop=model.drop,
        chat_keep=cache.rule.keep if cache.rule.turns else None,
        progress=cache.progress,
        bookmark=cache.bookmark,
        snapshot=cache.snapshot.progress if cache.snapshot else None,
        messages=history,
    )
    return header, arrays


def _is_session(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return _KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def write(state: State, file: PathLike) -> None:
    header, path = json.dumps(dataclasses.asdict(state[0])), Path(os.path.realpath(file))
    data = safetensors.numpy.save(state[1], {_KEY: header, "sha256": _digest(header, state[1])})
    with file_errors(f"write {file}"):
        if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_session(path))):
            raise Error(f"{file} is something other than a saved session; choose another name, or remove it")
        with files.replacing(path) as temporary:
            temporary.touch(0o600)  # it holds the conversation
            temporary.write_bytes(data)


def _read(file: PathLike) -> State:
    with file_errors(f"read {file}"), safetensors.safe_open(file, "numpy") as opened:
        metadata = opened.metadata() or {}
        if _KEY not in metadata:
            raise Error(f"{file} is not a saved session")
        fields = records.parse_json(metadata[_KEY], f"the header of {file}")
        if isinstance(version := fields.get("format_version"), int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{file} has format {version}, and this everlite reads up to {FORMAT_VERSION}; upgrade"
            )
        arrays = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (not a dict)
    if _digest(metadata[_KEY], arrays) != metadata.get("sha256"):
        raise ValueError("its checksum does not match")
    return records.build(Header, fields, "header"), arrays


def _rule(model: "Model", header: Header, file: PathLike) -> Rule:
    if header.graph_sha256 != model._manifest.files[GRAPH].sha256:
        raise Error(f"{file} was saved by another model or another export, {header.model:.100}; load that one")
    if (header.context, header.keep, header.drop) != (model.context, model.keep, model.drop):
        settings = f"context {header.context}, keep {header.keep} and drop {header.drop}"
        raise Error(f"{file} was saved with {settings}; load the model with those")
    if header.chat_keep is None:
        return model._rule
    if not 0 <= header.chat_keep <= model.context - model.drop:
        raise ValueError("chat_keep is out of range")
    return dataclasses.replace(model._rule, keep=header.chat_keep, turns=model._turns)


def _fill(cache: Cache, p: Progress, arrays: Mapping[str, Array], prefix: str) -> None:
    ordered = 0 <= p.dropped <= p.evicted_at <= p.length <= min(p.written, len(cache.tokens))
    if not ordered or p.held > cache.rule.context or not all(np.isfinite(a).all() for a in arrays.values()):
        raise ValueError("its state is impossible")
    cache.adopt(p, {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)})
    cache.unread_from(p.length)


def read(model: "Model", cache: Cache, file: PathLike) -> list[Message]:
    """Fills an empty cache, and returns the chat's messages."""
    try:
        header, arrays = _read(file)
        cache.set_rule(_rule(model, header, file))
        cache.tokens = array("i", checks.token_ids(arrays["tokens"], model._manifest.vocabulary))
        snapshot = None
        if header.snapshot and header.bookmark is not None:
            _fill(snapshot := cache.fork(header.bookmark), header.snapshot, arrays, _SNAPSHOT)
        _fill(cache, header.progress, arrays, "")
        cache.bookmark, cache.snapshot = header.bookmark, snapshot
        messages = json.loads(header.messages)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise Error(f"{file} is damaged, or is not a saved session ({first_line(error)})") from None
    return checked_messages(messages) if messages else []
