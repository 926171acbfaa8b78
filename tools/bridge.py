"""Builds the app's JNI bridge, and puts LiteRT beside it."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from fetch import ROOT, litert_library, run

SOURCES = ROOT / "android_demo/app/src"


def jdk() -> Path:
    javac = shutil.which("javac", path=f"{os.environ.get('JAVA_HOME')}/bin") or shutil.which("javac")
    if not javac:
        sys.exit("javac is not installed; install a JDK")
    return Path(javac).resolve().parents[1]


def build_libraries(folder: Path, target: str, platform: str, clang: str | Path = "clang") -> None:
    """`target` is clang's name for the machine, and `platform` is pip's."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(litert_library(platform), folder / "liblitert-lm.so")
    compile_c = [clang, f"--target={target}", "-shared", "-fPIC", "-O2", "-ffreestanding", "-nostdlib", "-fuse-ld=lld"]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "stdio.h").touch()  # jni.h includes it, and uses nothing from it
        # Linking against an empty stand-in records which of the system's libraries to look in.
        (scratch / "dl.c").write_text("void dlopen(void) {} void dlsym(void) {}\n")
        system = "libdl.so" if "android" in target else "libdl.so.2"
        run(*compile_c, scratch / "dl.c", f"-Wl,-soname,{system}", "-o", scratch / system)
        headers = [scratch, *(path.parent for path in (jdk() / "include").rglob("jni*.h"))]
        checks = ["-Wall", "-Werror", "-fno-stack-protector", "-Wl,--no-undefined,-z,max-page-size=16384"]
        inputs: list[str | Path] = [*(f"-I{path}" for path in headers), SOURCES / "main/cpp/bridge.c", scratch / system]
        run(*compile_c, *checks, *inputs, "-Wl,-soname,libeverlite.so", "-o", folder / "libeverlite.so")
