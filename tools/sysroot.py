"""An ARM64 Debian with Python, a JVM and everlite's dependencies, to run under qemu as one of three processors."""

import compileall
import functools
import os
import tomllib
from pathlib import Path

import build_kernels
from fetch import ROOT, cached, pip, unpack_debs

_BASE = "fp asimd evtstrm crc32 cpuid"
# Name -> its part number and features. They are those of the Raspberry Pi 3, 4 and 5.
PROCESSORS = {
    "cortex-a53": ("0xd03", _BASE),
    "cortex-a72": ("0xd08", _BASE),
    "cortex-a76": ("0xd0b", f"{_BASE} aes pmull sha1 sha2 atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"),
}
_PACKAGES = ["python3.11", "libasan8", "libstdc++6", "openjdk-17-jre-headless"]
_PLATFORMS = ["manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64"]


def _system() -> Path:
    def fill(folder: Path) -> None:
        unpack_debs(folder, "bookworm", "arm64", _PACKAGES, dependencies=True)
        compileall.compile_dir(folder / "usr/lib/python3.11", quiet=2)  # the guest would be far slower at it

    return cached("arm64", _PACKAGES, fill)


def _wheels() -> Path:
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return cached("wheels", wanted, lambda f: pip("install", _PLATFORMS, "--target", f, *wanted))


def _root(processor: str) -> Path:
    """The system, with a /proc/cpuinfo of its own. XNNPACK crashes unless that lists as many cores as the host has."""
    system = _system()
    part, features = PROCESSORS[processor]
    cores = os.cpu_count() or 1
    fields = f"Features\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
    text = "".join(f"processor\t: {core}\n{fields}CPU part\t: {part}\nCPU revision\t: 1\n\n" for core in range(cores))

    def fill(folder: Path) -> None:
        for name in ("etc", "lib", "usr"):
            (folder / name).symlink_to(system / name)
        (folder / "proc").mkdir()
        (folder / "proc/cpuinfo").write_text(text)

    return cached(processor, (system, text), fill)


def emulated(processor: str, program: str, **environment: object) -> list[str]:
    """The start of a command that runs one of the guest's programs. It cannot start another."""
    settings = [word for name, value in environment.items() for word in ("-E", f"{name}={value}")]
    return ["qemu-aarch64", "-L", str(_root(processor)), "-cpu", processor, *settings, str(_system() / program)]


@functools.cache
def _build_kernels() -> None:
    build_kernels.build("linux-aarch64", build_kernels.PACKAGE)


def python(processor: str, **environment: object) -> list[str]:
    """With everlite from this checkout."""
    _build_kernels()
    path = os.pathsep.join(map(str, [_wheels(), *(ROOT / name for name in ("runtime", "export", "cli"))]))
    environment |= {"PYTHONPATH": path, "PYTHONHOME": _system() / "usr"}
    return [*emulated(processor, "usr/bin/python3.11", **environment), "-s"]
