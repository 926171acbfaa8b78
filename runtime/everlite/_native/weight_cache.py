"""XNNPACK's packed weights, kept on disk so that loading is quick and processes share one copy.

XNNPACK trusts any cache file that it is given, and answers with that file's weights. So the name holds the graph's
hash, the LiteRT build and the processor, and a file gets its name only once it is complete.
"""

import functools
import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from everlite._native import litert, machine
from everlite._store import files

_SLACK = 1.25  # packed weights are a little larger than stored ones


@functools.cache
def _build() -> str:
    """Read once, as the library is: an upgrade may replace the file under a process that goes on with the old one."""
    return files.sha256(litert.library_path())


def _name() -> str:
    key = f"{_build()}\n{machine.processor()}"
    return hashlib.sha256(key.encode()).hexdigest()[:16]


def _stamp(file: BinaryIO) -> str:
    stat = os.fstat(file.fileno())
    return f"-{stat.st_size}-{stat.st_mtime_ns}"


def compile_cached(
    graph: Path, folder: Path, threads: int, warm_up: Callable[[litert.CompiledModel], None] = lambda _: None
) -> litert.CompiledModel:
    """Compiles `graph`. `folder` is named after the graph's hash; `warm_up` runs before a new cache is published."""
    name = _name()
    for path in folder.glob(f"{name}-*.xnnpack"):
        try:
            with path.open("rb") as file:
                if path.stem.endswith(_stamp(file)):  # else it has been changed, and XNNPACK might abort on it
                    model = litert.CompiledModel(graph, threads, file.fileno())
                    machine.use_huge_pages(file.fileno(), just_written=False)
                    warm_up(model)
                    return model
            path.unlink()
        except OSError:
            continue

    with ExitStack() as stack:
        try:
            staging = stack.enter_context(files.staging(folder))
            # XNNPACK aborts the process when a write fails.
            roomy = shutil.disk_usage(folder).free > _SLACK * graph.stat().st_size + (1 << 20)
            new = stack.enter_context((staging / "packed").open("w+b")) if roomy else None
        except OSError:
            new = None
        if new is None:
            with machine.releasing_pages(graph.stat()):
                model = litert.CompiledModel(graph, threads)
                warm_up(model)
            return model
        with machine.releasing_pages(graph.stat(), os.fstat(new.fileno())):
            model = litert.CompiledModel(graph, threads, new.fileno())
            warm_up(model)
        try:
            os.fsync(new.fileno())
            machine.use_huge_pages(new.fileno(), just_written=True)
            (staging / "packed").rename(folder / f"{name}{_stamp(new)}.xnnpack")
        except OSError:
            pass  # this process has its mapping; the next one packs again
        return model
