"""XNNPACK's packed weights, kept on disk so that loading is quick and processes share one copy.

XNNPACK trusts any cache file that it is given, and answers with that file's weights. So the name holds the graph's
hash, the LiteRT build and the processor, and a file gets its name only once it is complete.
"""

import functools
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from everlite._native import litert
from everlite._native.selection import EVERYTHING, Selection
from everlite.common import files, machine
from everlite.common.pinned import FileChangedError, PinnedFile
from everlite.format.bundle import open_bundle

_SLACK = 1.25  # packed weights are a little larger than stored ones
_SPARE_BYTES = 1 << 20
_STALE_SECONDS = 7 * 24 * 3600


@functools.cache
def _build() -> str:
    """Read once, as the library is: an upgrade may replace the file under a process that goes on with the old one."""
    return files.sha256(litert.library_path())


def _name() -> str:
    key = f"{_build()}\n{machine.processor()}"
    return hashlib.sha256(key.encode()).hexdigest()[:16]


def _stamp(stat: os.stat_result) -> str:
    return f"-{stat.st_size}-{stat.st_mtime_ns}"


def _find(folder: Path, name: str) -> Path | None:
    """Removes caches that have been changed, on which XNNPACK might abort, and the twins that rival processes made."""
    found = None
    for path in sorted(folder.glob(f"{name}-*.xnnpack")):
        with suppress(OSError):
            if found is None and path.stem.endswith(_stamp(path.stat())):
                found = path
            else:
                path.unlink()
    return found


def _note_use(path: Path) -> None:
    """Sets the access time, which many file systems do not keep up by themselves."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def _prune_stale(packed: Path) -> None:
    """Another build's or processor's caches go once they are unused: two environments or machines may share a home."""
    name = _name()
    for path in packed.glob("*/*.xnnpack"):
        with suppress(OSError):
            if not path.name.startswith(name) and time.time() - path.stat().st_atime > _STALE_SECONDS:
                path.unlink()


def _pack(
    graph: PinnedFile, folder: Path, name: str, compile_with: Callable[[int], litert.CompiledModel]
) -> Path | None:
    """Writes a new cache; None if there is no room for one."""
    with files.staging(folder) as staging:
        # XNNPACK aborts the process when a write fails.
        if shutil.disk_usage(folder).free <= _SLACK * graph.stamp.size + _SPARE_BYTES:
            return None
        new = staging / "packed"
        with new.open("w+b") as file:
            with machine.releasing_pages(graph.stat(), os.fstat(file.fileno())):
                compile_with(file.fileno()).close()  # Windows cannot rename a file that is open or mapped
            os.fsync(file.fileno())
            machine.drop_written_pages(file.fileno())
        path = folder / f"{name}{_stamp(new.stat())}.xnnpack"
        files.rename(new, path)
    return path


def compile_cached(
    graph: Path,
    folder: Path,
    threads: int,
    warm_up: Callable[[litert.CompiledModel], None] = lambda _: None,
    sizes: Mapping[int, int] | None = None,
    selection: Selection = EVERYTHING,
) -> litert.CompiledModel:
    """Compiles a bundle's graph, and refuses any but the one whose hash `folder` is named after.

    `warm_up` runs before a new cache is published.
    `sizes` replaces placeholders. They change no weight, so one cache serves every size.
    """
    file = open_bundle(graph.parent).open(graph.name)
    if not file.sha256().startswith(folder.name):
        raise FileChangedError(graph)
    warmed = False

    def compile_with(weight_cache: int | Path | None) -> litert.CompiledModel:
        nonlocal warmed
        model = litert.CompiledModel(file, threads, weight_cache, sizes, selection)
        try:
            if not warmed:
                warm_up(model)
        except BaseException:
            model.close()
            raise
        warmed = True
        return model

    if selection.direct:  # next to nothing is packed
        return compile_with(None)
    name = _name()
    if selection.signatures:  # XNNPACK aborts on a cache that lacks a matrix, and other signatures may have others
        name += hashlib.sha256(" ".join(selection.signatures).encode()).hexdigest()[:4]
    with suppress(OSError):  # with no usable disk, the weights are packed in memory
        _prune_stale(folder.parent)
        path = _find(folder, name) or _pack(file, folder, name, compile_with)
        if path:
            _note_use(path)
            stat = path.stat()
            model = compile_with(path)
            machine.use_huge_pages(stat)
            return model
    with machine.releasing_pages(file.stat()):
        return compile_with(None)
