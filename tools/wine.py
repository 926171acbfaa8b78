"""Windows' own Python with everlite's wheel installed, to run under Wine."""

import os
import subprocess
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fetch import ROOT, cached, pip, run
from wheels import build_wheel

_PYTHON = "python=3.11"
_PLATFORMS = ["win_amd64"]
_SETTINGS = {
    "WINEDEBUG": "-all",
    # Microsoft's C runtime in place of Wine's. No .NET, browser or desktop menu is set up.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe=d",
    "OPENBLAS_NUM_THREADS": "1",
}
# Extensions written in Rust take random bytes from a library that Wine 8 lacks.
_PROCESS_PRNG = """
__declspec(dllimport) unsigned char SystemFunction036(void *buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long size) {
    return SystemFunction036(buffer, (unsigned long)size);
}
"""


def _build_process_prng(folder: Path) -> None:
    scratch = folder.parent
    (scratch / "prng.c").write_text(_PROCESS_PRNG)
    (scratch / "advapi32.def").write_text("LIBRARY advapi32.dll\nEXPORTS\nSystemFunction036\n")
    run("clang", "--target=x86_64-pc-windows-msvc", "-c", "prng.c", "-o", "prng.obj", cwd=scratch)
    run("lld-link", "/def:advapi32.def", "/machine:x64", "/out:advapi32.lib", cwd=scratch)
    run("lld-link", "/dll", "/noentry", "prng.obj", "advapi32.lib", "/out:bcryptprimitives.dll", cwd=scratch)
    (scratch / "bcryptprimitives.dll").rename(folder / "bcryptprimitives.dll")


def _python() -> Path:
    """With everlite's dependencies. pip reads markers as the host would, so tqdm's colorama is named here."""
    wanted = [*tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"], "colorama"]

    def fill(folder: Path) -> None:
        folder.rmdir()
        run("micromamba", "create", "-qy", "-p", folder, "--platform", "win-64", "-c", "conda-forge", _PYTHON)
        pip("install", _PLATFORMS, "--no-compile", "--upgrade", "--target", folder / "Lib/site-packages", *wanted)
        _build_process_prng(folder)

    return cached("windows", (_PYTHON, wanted, _PROCESS_PRNG), fill) / "python.exe"


@dataclass(frozen=True)
class Windows:
    python: list[str]  # the start of a command
    environment: dict[str, str]
    drive: Path  # C:

    def path(self, host: Path) -> str:
        """What Windows calls a path on the drive."""
        return "C:\\" + str(host.relative_to(self.drive)).replace("/", "\\")


@contextmanager
def windows(folder: Path) -> Iterator[Windows]:
    """A new Windows 10 in an empty folder, with a wheel built from this checkout. Its programs end with the block."""
    python = _python()
    pip("install", _PLATFORMS, "--no-deps", "--target", folder / "site", build_wheel("win32-amd64", folder))
    inherited = {name: os.environ[name] for name in ("HOME", "PATH") if name in os.environ}
    environment = inherited | _SETTINGS
    environment["LC_ALL"] = "C.UTF-8"  # how Wine reads the host's file names; Windows' code page is then 1252
    environment["WINEPREFIX"] = str(folder / "prefix")
    environment["PYTHONPATH"] = f"Z:{folder / 'site'}"

    def control(*command: str) -> None:
        """Wine's services inherit the streams, and would hold a pipe open."""
        silent = subprocess.DEVNULL
        subprocess.run(command, env=environment, stdin=silent, stdout=silent, stderr=silent, check=True)

    (folder / "prefix").mkdir()
    control("wineserver", "--persistent")  # or each command would start Windows again
    try:
        control("wine", "winecfg", "-v", "win10")
        yield Windows(["wine", str(python)], environment, folder / "prefix/drive_c")
    finally:
        control("wineserver", "--kill")
