"""Finds the adapter that LiteRT would use. Only its log names one, and its GPU library crashes some processors."""

import functools
import logging
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from everlite._native import api, chatter, compiling
from everlite._native.selection import GpuOptions, Selection
from everlite.common import children
from everlite.common.errors import Error

_PATIENCE_SECONDS = 60
_SELECTED = re.compile(r"Selected adapter: (.+?), arch=.*adapterType=(.*)")
_METAL = re.compile(r"Metal")  # that accelerator is not WebGPU's, and names no adapter


@dataclass(frozen=True)
class Adapter:
    name: str
    is_software: bool
    library: Path


@functools.cache
def find_adapter() -> Adapter:
    library = api.sharing_library_path() or api.library_path()
    child = children.run_function(_compile_nothing, [str(library)], _PATIENCE_SECONDS)
    chatter.log.debug("%s", child.log)
    selected = _SELECTED.search(child.log)
    if child.status not in (0, 1):
        raise Error("LiteRT's GPU library crashes on this machine")
    if selected:
        return Adapter(selected[1], "Software" in selected[2], library)
    if not child.status and sys.platform == "darwin" and _METAL.search(child.log):
        return Adapter("Metal", False, library)
    raise Error("no GPU adapter was found; LiteRT needs a driver for Vulkan, Direct3D 12 or Metal")


def _compile_nothing(library: str) -> None:
    chatter.log.setLevel(logging.DEBUG)
    compiling.of_empty_graph(Selection(gpu=GpuOptions(Path(library), ""))).compile(threads=1, weight_cache=None)
