"""Describes bundles and saved sessions, with what is particular to this machine."""

import dataclasses
import json
from pathlib import Path

from everlite._native.selection import select
from everlite.common import checks
from everlite.format import catalog, saved_session
from everlite.format.bundle import PathLike, open_bundle


@dataclasses.dataclass(frozen=True)
class SessionInfo:
    path: Path
    format_version: int
    source: str  # the checkpoint's name
    model: str  # with the type of its weights
    context: int
    keep: int
    drop: int
    tokens: int
    forgotten_tokens: int
    pinned: int  # tokens
    messages: int  # 0 for plain text
    size: int  # bytes


def describe_session(file: PathLike) -> SessionInfo:
    """Reads and checks a file that `Session.save` wrote, without loading its model."""
    path = checks.path("file", file)
    header, arrays = saved_session.read(path)
    with saved_session.damage_errors(path):
        return SessionInfo(
            path=path,
            format_version=header.format_version,
            source=header.source,
            model=header.model,
            context=header.context,
            keep=header.keep,
            drop=header.drop,
            tokens=len(arrays["tokens"]),
            forgotten_tokens=header.progress.dropped,
            pinned=header.pin.tokens if header.pin else 0,
            messages=len(json.loads(header.messages)),
            size=path.stat().st_size,
        )


def describe_bundle(model: PathLike) -> catalog.BundleInfo:
    """Reads a bundle's manifest, without loading the model."""
    bundle = open_bundle(model)
    selection = select(bundle.manifest)
    kernels = selection.kernels or catalog.BUILT_IN
    return dataclasses.replace(catalog.describe(bundle), kernels=kernels, products=selection.products)
