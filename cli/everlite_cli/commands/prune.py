"""Frees the disk of what killed processes left, and of the packed weights of bundles that are gone.

It never deletes a model or a saved session, and leaves what a running process uses.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from absl import flags

import everlite
from everlite.common import files, home
from everlite.common.errors import file_errors
from everlite_cli import disk

USAGE = ""

_Freed = Iterator[tuple[str, int]]  # what, and its bytes


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_bool("packed", False, "Also every model's packed weights. Its next load packs them again.", **here)
    downloads = "Also the checkpoints in the hub's cache that exports have read. A new export downloads them again."
    flags.DEFINE_bool("downloads", False, downloads, **here)
    flags.DEFINE_bool("dry_run", False, "Say what would go, and delete nothing.", short_name="n", **here)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    if values.downloads and home.are_downloads_being_read():
        raise everlite.Error("an export is running, and may be reading a download; try again when it has finished")
    downloads = disk.Downloads(disk.installed())
    steps = [_leftovers(values.dry_run), _packed(values.packed, values.dry_run)]
    if values.downloads:
        steps.append(_downloads(downloads, values.dry_run))
    verb = "would free" if values.dry_run else "freed"
    total = 0
    for step in steps:
        for what, size in step:
            print(f"{verb} {disk.spelled(size)}: {what}", flush=True)
            total += size
    print(f"{verb} {disk.spelled(total)} in all", flush=True)
    if downloads.snapshots and not values.downloads:
        size = downloads.size(downloads.snapshots)
        print(f"Downloads take {disk.spelled(size)} of the hub's cache; --downloads deletes them.", file=sys.stderr)


def _leftovers(dry_run: bool) -> _Freed:
    for place in home.staging_places():
        sizes = {folder: disk.size_of(folder) for folder in files.staged(place) if files.is_abandoned(folder)}
        if not dry_run:
            files.remove_abandoned(place)
        for folder, size in sizes.items():
            if dry_run or not folder.exists():
                yield f"unfinished work in {place}", size


def _packed(everything: bool, dry_run: bool) -> _Freed:
    orphans = home.orphaned_packed()
    caches = sorted(cache for cache in home.home().glob("packed/*/*.xnnpack") if everything or cache.parent in orphans)
    mapped = _mapped_files() if caches else set()
    for cache in caches:
        if cache.resolve() in mapped:
            print(f"kept, since a running model uses it: {cache}", file=sys.stderr)
            continue
        size = disk.size_of(cache)
        if not dry_run:
            with file_errors(f"remove {cache}"):
                cache.unlink(missing_ok=True)
        yield f"packed weights in {cache.parent}", size
    for folder in orphans:
        if not dry_run and not any(folder.glob("*.xnnpack")):
            with suppress(OSError):  # what is left is notes, and the GPU's programs
                home.remove_packed(folder)


def _mapped_files() -> set[Path]:
    """By any process that may be looked at. macOS tells of none, but there a mapped file outlives its name."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError, AttributeError):
            found |= {Path(region.path) for region in process.memory_maps()}
    return found


def _downloads(downloads: disk.Downloads, dry_run: bool) -> _Freed:
    for repo in sorted({repo for repo, _ in downloads.snapshots}):
        yield f"the download of {repo}", downloads.remove(repo, dry_run)
