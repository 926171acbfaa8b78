"""Builds the app's JNI bridge with the kernels, and puts LiteRT beside it."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import build_kernels
from fetch import ROOT, litert_library, run

SOURCES = ROOT / "android_demo/app/src"
# All that the library imports: by Android's name for a system library, glibc's name and the functions.
IMPORTS = {
    "libdl.so": ("libdl.so.2", ["dlopen", "dlsym"]),
    "libm.so": ("libm.so.6", ["exp2f"]),
    "libc.so": (
        "libc.so.6",
        [
            *("calloc", "free", "malloc", "memcpy", "memmove", "memset", "getauxval"),
            *("close", "mmap", "munmap", "open"),
            *("pthread_create", "pthread_join", "sched_yield", "sem_destroy", "sem_init", "sem_post", "sem_wait"),
        ],
    ),
}


def jdk() -> Path:
    javac = shutil.which("javac", path=f"{os.environ.get('JAVA_HOME')}/bin") or shutil.which("javac")
    if not javac:
        sys.exit("javac is not installed; install a JDK")
    return Path(javac).resolve().parents[1]


def _stand_ins(compile_c: list[str | Path], scratch: Path, android: bool) -> list[Path]:
    """Linking against empty functions records which of the system's libraries to look in."""
    libraries = []
    for android_name, (glibc_name, functions) in IMPORTS.items():
        library = scratch / (android_name if android else glibc_name)
        source = scratch / "stand_in.c"
        source.write_text("".join(f"void {function}(void) {{}}\n" for function in functions))
        run(*compile_c, source, f"-Wl,-soname,{library.name}", "-o", library)
        libraries.append(library)
    return libraries


def build_libraries(folder: Path, target: str, platform: str, clang: str | Path = "clang") -> None:
    """`target` is clang's name for the machine, and `platform` is pip's."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(litert_library(platform), folder / "liblitert-lm.so")
    compile_c = [clang, f"--target={target}", "-shared", "-fPIC", "-ffreestanding", "-nostdlib", "-fuse-ld=lld"]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "stdio.h").touch()  # jni.h includes it, and uses nothing from it
        (scratch / "exports").write_text("{ global: Java_*; local: *; };\n")
        headers = [scratch, build_kernels.SOURCES, *(path.parent for path in (jdk() / "include").rglob("jni*.h"))]
        flags = [*build_kernels.FLAGS, "-Werror", "-fno-stack-protector", *(f"-I{path}" for path in headers)]
        flags.append("-Wl,--no-undefined,-z,max-page-size=16384,-soname,libeverlite.so")
        flags.append(f"-Wl,--version-script={scratch / 'exports'}")
        sources = [SOURCES / "main/cpp/bridge.c", *build_kernels.sources()]
        system = _stand_ins(compile_c, scratch, android="android" in target)
        run(*compile_c, *flags, *sources, *system, "-o", folder / "libeverlite.so")
