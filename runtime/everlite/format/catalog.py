"""Describes, lists and removes bundles, without loading them."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from everlite.common import advice, files, home, names
from everlite.common.errors import Error, file_errors
from everlite.format.bundle import Bundle
from everlite.format.kinds import read_manifest
from everlite.format.manifest import Contents

BUILT_IN = "built-in"


@dataclass(frozen=True)
class BundleInfo:
    path: Path
    format_version: int
    kind: str
    source: str
    revision: str | None
    model_type: str
    options: dict[str, str]  # of the export
    size: int  # bytes
    layers: int
    vocabulary: int
    # Of a text model:
    max_context: int = 0  # and of an embedding model
    stop_tokens: list[int] = field(default_factory=list)
    sampling: dict[str, float] = field(default_factory=dict)  # the checkpoint's defaults
    chat: bool = False  # whether it has a chat template
    drafter: bool = False  # whether it has a DFlash drafter
    # Of a speech model:
    lookaheads: list[int] = field(default_factory=list)
    languages: list[str] = field(default_factory=list)
    # Of any:
    fused: bool = False  # whether it has signatures for everlite's own kernels
    kernels: str = BUILT_IN  # the instruction set of those that would run on this machine
    products: str = "xnnpack"  # or "kernels": what would multiply by the weights here
    gpu: bool = False  # whether it has graphs that the GPU may take
    # Of an embedding model:
    width: int = 0  # of a vector
    prompts: dict[str, str] = field(default_factory=dict)
    # Of any:
    packed_path: Path | None = None  # where its packed weights are, or will be; bundles with one graph share them


def describe(bundle: Bundle[Contents]) -> BundleInfo:
    manifest = bundle.manifest
    return BundleInfo(
        path=bundle.folder,
        format_version=manifest.format_version,
        source=manifest.source,
        revision=manifest.revision,
        model_type=manifest.model_type,
        options=manifest.options,
        size=sum(file.size for file in manifest.files.values()),
        fused=bool(manifest.fused or manifest.direct),
        packed_path=bundle.packed_folder,
        **manifest.summary(),
    )


def list_bundles() -> list[str]:
    """The names of the models in EVERLITE_HOME, as `owner/model:variant`."""
    return list(home.model_folders())


def remove_bundle(name: str) -> list[str]:
    """Deletes a model from EVERLITE_HOME, with its weight cache; every variant if none is named. Returns what went."""
    if not isinstance(name, str):
        raise Error(f"name must be a string from list_bundles, not {name!r:.40}")
    by_path = {full_name: folder for full_name, folder in home.model_folders().items() if str(folder) == name}
    chosen = by_path or names.installed_variants(name)
    if not chosen:
        remedy = advice.installed_like(name) or "`everlite list` shows what is"
        raise Error(f"{name} is not in {home.home()}; {remedy}")
    for folder in chosen.values():
        with suppress(Error):  # a download from before there were notes would be lost track of
            manifest = read_manifest(folder)
            if manifest.revision:
                home.note_download(manifest.source, manifest.revision)
        with file_errors(f"remove {folder}"):
            with files.staging(folder.parent) as scratch:
                files.rename(folder, scratch / folder.name)  # one rename, so no half of a bundle is ever seen
            with suppress(OSError):
                folder.parent.rmdir()
                folder.parent.parent.rmdir()
    home.prune_packed()
    return list(chosen)
