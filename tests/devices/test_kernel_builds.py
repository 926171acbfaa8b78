"""The kernels under the sanitisers and on emulated ARM64, and the wheels that carry them."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import build_kernels
import sysroot
import wheels
from everlite._native import kernels
from fetch import run

pytestmark = pytest.mark.device

CHECK = Path(__file__).parents[1] / "support/check_kernels.py"
SANITISED = [*build_kernels.FLAGS, "-O1", "-g", "-Werror", "-fPIC", "-fno-sanitize-recover=all"]


def test_this_processors_sets_under_the_sanitisers(tmp_path):
    library = tmp_path / "kernels.so"
    run("gcc", *SANITISED, "-shared", "-fsanitize=address,undefined", *build_kernels.sources(), "-o", library, "-lm")
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # Python leaks at exit
    environment["LD_PRELOAD"] = run("gcc", "-print-file-name=libasan.so").strip()
    command = [sys.executable, CHECK, library]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == kernels.instruction_sets(kernels.library())


@pytest.mark.parametrize(
    ("processor", "expected"), [("cortex-a53", ["neon", "plain"]), ("cortex-a76", ["neon-dot", "neon", "plain"])]
)
def test_neon(processor, expected):
    assert run(*sysroot.python(processor), CHECK).split() == expected


def test_neon_under_the_address_sanitiser(tmp_path):
    """Clang instruments the code, and Debian's runtime for ARM64 checks it."""
    library = tmp_path / "kernels.so"
    freestanding = ["--target=aarch64-linux-gnu", "-ffreestanding"]
    run("clang", *SANITISED, *freestanding, "-fsanitize=address", "-c", *build_kernels.sources(), cwd=tmp_path)
    run("ld.lld", "-shared", *tmp_path.glob("*.o"), "-o", library)  # clang would look for a runtime of its own
    assert b"__asan_report_load" in library.read_bytes()
    python = sysroot.python("cortex-a76", LD_PRELOAD="libasan.so.8")
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run([*python, CHECK, library], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["neon-dot", "neon", "plain"]


@pytest.mark.parametrize(
    ("name", "magic", "instruction_set"),
    [
        ("linux-aarch64", b"\x7fELF", b"neon-dot"),
        ("darwin-arm64", b"\xcf\xfa\xed\xfe", b"neon-dot"),
        ("win32-arm64", b"MZ", b"neon-dot"),
    ],
)
def test_a_wheel_holds_its_platforms_library_and_no_other(tmp_path, name, magic, instruction_set):
    """The other two platforms' wheels are installed and run by the other tests."""
    with zipfile.ZipFile(wheels.build_wheel(name, tmp_path)) as wheel:
        (member,) = [member for member in wheel.namelist() if "/kernels-" in member]
        library = wheel.read(member)
    assert member.startswith(f"everlite/_native/kernels-{name}.")
    assert library.startswith(magic)
    assert instruction_set in library
    assert b"everlite_register" in library
