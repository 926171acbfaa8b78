"""hatchling's hook: compiles the kernels into each wheel, or for an editable install into the checkout."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parent))  # hatchling loads this file by its path

import build_kernels


class KernelsHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        name = os.environ.get(build_kernels.PLATFORM_VARIABLE) or build_kernels.this_platform()
        if name not in build_kernels.PLATFORMS:  # built-in operators run there
            return
        if version == "editable":
            build_kernels.build(name, build_kernels.PACKAGE)
            return
        self._scratch = tempfile.TemporaryDirectory()
        library = build_kernels.build(name, Path(self._scratch.name))
        build_data["force_include"][str(library)] = f"everlite/_native/{library.name}"
        build_data["tag"] = f"py3-none-{build_kernels.PLATFORMS[name].wheel_tag}"
        build_data["pure_python"] = False
