"""What models take on disk: in EVERLITE_HOME, and in the hub's cache."""

import dataclasses
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import everlite
from everlite.common import home

Snapshot = tuple[str, str]  # a repository and a commit


def size_of(path: Path | None) -> int:
    """Of a file, or of all in a folder. Links are not followed, and what is gone has none."""
    if path is None:
        return 0
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]  # noqa: PTH118
    if path.is_file():
        paths = [str(path)]
    total = 0
    for file in paths:
        with suppress(OSError):
            total += os.lstat(file).st_size
    return total


def megabytes(size: int) -> float:
    return round(size / 1e6, 1)


def spelled(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def installed() -> list[everlite.BundleInfo]:
    """Those that can be read."""
    found = []
    for name in everlite.list_bundles():
        with suppress(everlite.Error):
            found.append(everlite.describe_bundle(name))
    return found


class Downloads:
    """The snapshots in the hub's cache that an export has read. Other programs' are never among them."""

    def __init__(self, bundles: Iterable[everlite.BundleInfo]) -> None:
        self._notes = home.noted_downloads()
        wanted = {*self._notes, *((info.source, info.revision) for info in bundles if info.revision)}
        self._files: dict[Snapshot, dict[Path, int]] = {}  # the size of each; snapshots share those that are equal
        if not wanted:
            return
        import huggingface_hub.errors  # slow to import

        try:
            self._cache = huggingface_hub.scan_cache_dir()
        except huggingface_hub.errors.CacheNotFound:
            return
        for repo in self._cache.repos:
            for revision in repo.revisions:
                snapshot = (repo.repo_id, revision.commit_hash)
                if repo.repo_type == "model" and snapshot in wanted:
                    self._files[snapshot] = {file.blob_path: file.size_on_disk for file in revision.files}

    @property
    def snapshots(self) -> list[Snapshot]:
        return sorted(self._files)

    def of(self, info: everlite.BundleInfo) -> list[Snapshot]:
        """Its checkpoint's, and those of its adapter and drafter."""
        parts = [info.options.get(key, "").partition(",")[0] for key in ("lora", "drafter")]
        return [each for each in self._files if each == (info.source, info.revision) or each[0] in parts]

    def size(self, snapshots: Iterable[Snapshot]) -> int:
        sizes = {path: size for snapshot in snapshots for path, size in self._files[snapshot].items()}
        return sum(sizes.values())

    def remove(self, repo_id: str, dry_run: bool) -> int:
        """Removes that repository's snapshots, and returns the bytes that frees. Files that others share stay."""
        snapshots = [snapshot for snapshot in self._files if snapshot[0] == repo_id]
        # A copy of a repository has the same commits, and the client would take the first that it finds.
        repos = frozenset(repo for repo in self._cache.repos if (repo.repo_type, repo.repo_id) == ("model", repo_id))
        plan = dataclasses.replace(self._cache, repos=repos).delete_revisions(*(commit for _, commit in snapshots))
        if dry_run:
            return plan.expected_freed_size
        plan.execute()
        left = [path for path in (*plan.repos, *plan.snapshots, *plan.blobs) if path.exists()]
        if left:  # the client only logs what it is refused
            raise everlite.Error(f"cannot remove {left[0]}; check that you may write there")
        for snapshot in snapshots:
            if snapshot in self._notes:
                self._notes[snapshot].unlink(missing_ok=True)
        return plan.expected_freed_size
