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


def library_path() -> Path:
    name = {"darwin": "libLiteRt.dylib", "win32": "libLiteRt.dll"}.get(sys.platform, "libLiteRt.so")
    spec = importlib.util.find_spec("ai_edge_litert")  # found, not imported: importing it is slow
    if spec:
        for folder in spec.submodule_search_locations or ():
            if Path(folder, name).exists():
                return Path(folder, name)
    raise Error(f"LiteRT's {name} is not installed; run: pip install 'ai-edge-litert>=2.3,<2.5'")


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(library_path()))


def status_of(function: str, *arguments: object) -> int:
    """Calls LiteRt<function>, with the GIL released. Zero is success."""
    return int(gate.call(getattr(library(), "LiteRt" + function), *arguments))


def failure(function: str, status: int) -> Error:
    return Error(f"LiteRT failed in {function} with status {status}; --verbose shows its log")


def call(function: str, *arguments: object) -> None:
    status = status_of(function, *arguments)
    if status:
        raise failure(function, status)


def create(function: str, *arguments: object) -> c_void_p:
    """For a function whose last argument receives a handle."""
    handle = c_void_p()
    call(function, *arguments, byref(handle))
    return handle


def destroyer(kind: str) -> Callable[[c_void_p], object]:
    """For handles of a kind such as "Model"."""
    function: Callable[[c_void_p], object] = getattr(library(), "LiteRtDestroy" + kind)
    return function


def destroy(handles: Handles) -> None:
    """Each leaves the list first, so an interrupt may leak one, but never frees one twice."""
    while handles:
        free, handle = handles.pop()
        gate.call(free, handle)
