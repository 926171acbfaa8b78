"""Builds the kernels with Zig's C compiler, which pip installs, and which builds for every platform from any.

python tools/build_kernels.py [PLATFORM...] puts them into this checkout.
"""

import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "runtime/kernels"
PACKAGE = ROOT / "runtime/everlite/_native"
PLATFORM_VARIABLE = "EVERLITE_PLATFORM"  # has a wheel built for another platform
# No contraction: rounding to int8 must match NumPy's.
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-Wall"]


class Platform(NamedTuple):
    target: str  # Zig's name
    wheel_tag: str
    suffix: str


# By Python's name for the system, and the processor. They are those that ai-edge-litert has wheels for.
PLATFORMS = {
    "linux-x86_64": Platform("x86_64-linux-gnu.2.27", "manylinux_2_27_x86_64", ".so"),
    "linux-aarch64": Platform("aarch64-linux-gnu.2.27", "manylinux_2_27_aarch64", ".so"),
    "darwin-arm64": Platform("aarch64-macos.12.0", "macosx_12_0_arm64", ".so"),
    "win32-amd64": Platform("x86_64-windows-gnu", "win_amd64", ".dll"),
    "win32-arm64": Platform("aarch64-windows-gnu", "win_arm64", ".dll"),
}


def this_platform() -> str:
    if sys.platform == "win32":  # an emulated Python reports the real processor
        return "win32-" + sysconfig.get_platform().removeprefix("win-")
    return f"{sys.platform}-{platform.machine()}"


def sources() -> list[Path]:
    return sorted(SOURCES.glob("*.c"))


def build(name: str, folder: Path) -> Path:
    chosen = PLATFORMS[name]
    library = folder / f"kernels-{name}{chosen.suffix}"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        new = Path(scratch, library.name)
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", chosen.target, "-mcpu=baseline"]
        environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": scratch}
        if not os.access(Path.home(), os.W_OK):
            environment.setdefault("ZIG_GLOBAL_CACHE_DIR", scratch)
        subprocess.run(
            [*compiler, *FLAGS, "-shared", "-fPIC", "-s", *sources(), "-o", new], check=True, env=environment
        )
        new.replace(library)  # a running process keeps the old one
    return library


def chosen_platforms(default: list[str]) -> list[str]:
    """From the command line."""
    names = sys.argv[1:] or default
    for name in names:
        if name not in PLATFORMS:
            sys.exit(f"{name} is not one of {', '.join(PLATFORMS)}")
    return names


if __name__ == "__main__":
    for wanted in chosen_platforms(default=[this_platform()]):
        print(build(wanted, PACKAGE))
