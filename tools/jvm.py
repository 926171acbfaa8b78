"""The app's Java core and JNI bridge on a desktop JVM, or on an emulated ARM64 one."""

import base64
import json
import os
import platform
import subprocess
from pathlib import Path
from typing import Any, Self

import sysroot
from bridge import SOURCES, build_libraries, jdk
from fetch import run


class Core:
    """Talks to Driver.java."""

    def __init__(self, scratch: Path, processor: str | None = None) -> None:
        machine = "aarch64" if processor else platform.machine()
        self.scratch = scratch
        libraries = scratch / "lib"
        build_libraries(libraries, f"{machine}-linux-gnu", f"manylinux_2_27_{machine}")
        run(
            jdk() / "bin/javac",
            "--release=17",
            "-d",
            scratch / "classes",
            *SOURCES.glob("*/java/org/everlite/core/*.java"),
        )
        java = [str(jdk() / "bin/java")]
        if processor:
            java = [*sysroot.emulated(processor, "usr/lib/jvm/java-17-openjdk-arm64/bin/java"), "-Xint"]
        java += ["-XX:+UseSerialGC", f"-XX:ErrorFile={scratch}/crash.log"]
        command = [*java, "-cp", str(scratch / "classes"), "org.everlite.core.Driver", str(scratch)]
        environment = os.environ | {"LD_LIBRARY_PATH": str(libraries)}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def __call__(self, do: str, **arguments: object) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(json.dumps({"do": do, **arguments}, default=str).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline(), object_hook=_with_text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()


def _with_text(fields: dict[str, Any]) -> dict[str, Any]:
    texts = {key: base64.b64decode(value).decode() for key, value in fields.items() if isinstance(value, str)}
    return fields | texts
