"""LiteRT's C library, through ctypes.

The wheel's Python `CompiledModel` holds the GIL during a run, wraps only flat buffers without copying, and loads a
GPU library that crashes older Arm cores. The C library beside it does none of that.
"""

import ctypes
import functools
import importlib.util
import sys
from collections.abc import Callable
from ctypes import byref, c_void_p
from pathlib import Path

from everlite.common import gate
from everlite.common.errors import Error

Handles = list[tuple[Callable[[c_void_p], object], c_void_p]]  # each with what frees it, in the order of creation

_SUFFIX = {"darwin": ".dylib", "win32": ".dll"}


def _installed(package: str, pattern: str) -> Path | None:
    spec = importlib.util.find_spec(package)  # found, not imported: importing it is slow
    folders = spec.submodule_search_locations if spec else None
    name = pattern + _SUFFIX.get(sys.platform, ".so")
    return next((path for folder in folders or () for path in Path(folder).glob(name)), None)


def library_path() -> Path:
    path = _installed("ai_edge_litert", "libLiteRt")
    if not path:
        raise Error("LiteRT's libLiteRt is not installed; run: pip install 'ai-edge-litert>=2.3,<2.5'")
    return path


def sharing_library_path() -> Path | None:
    """LiteRT-LM's build of LiteRT, if it is installed. Only with it can the GPU's signatures share their weights.

    ai-edge-litert's two libraries are built with different C++ standard libraries, and crash when they try to.
    """
    return _installed("litert_lm", "*litert-lm")


def failure(function: str, status: int) -> Error:
    return Error(f"LiteRT failed in {function} with status {status}; --verbose shows its log")


class Library:
    """A handle is good only in the library that made it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._functions = ctypes.CDLL(str(path))

    def function(self, name: str) -> Callable[..., int]:
        """LiteRt<name>."""
        function: Callable[..., int] = getattr(self._functions, "LiteRt" + name)
        return function

    def status_of(self, function: str, *arguments: object) -> int:
        """Calls it with the GIL released. Zero is success."""
        return int(gate.call(self.function(function), *arguments))

    def call(self, function: str, *arguments: object) -> None:
        status = self.status_of(function, *arguments)
        if status:
            raise failure(function, status)

    def create(self, function: str, *arguments: object) -> c_void_p:
        """For a function whose last argument receives a handle."""
        handle = c_void_p()
        self.call(function, *arguments, byref(handle))
        return handle

    def destroyer(self, kind: str) -> Callable[[c_void_p], object]:
        """For handles of a kind such as "Model"."""
        return self.function("Destroy" + kind)


@functools.cache
def library(path: Path | None = None) -> Library:
    """By default, ai-edge-litert's."""
    return Library(path or library_path())


def destroy(handles: Handles) -> None:
    """Each leaves the list first, so an interrupt may leak one, but never frees one twice."""
    while handles:
        free, handle = handles.pop()
        gate.call(free, handle)
