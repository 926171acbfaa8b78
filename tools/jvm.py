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
        self._command = [*java, "-cp", str(scratch / "classes"), "org.everlite.core.Driver", str(scratch)]
        self._environment = os.environ | {"LD_LIBRARY_PATH": str(libraries)}
        self.process = self._start({})

    def _start(self, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        environment = self._environment | variables
        return subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def restart(self, **variables: str) -> None:
        """Kills the JVM, and starts another on the same files, with these added to its environment."""
        self.__exit__()
        self.process = self._start(variables)

    def send(self, do: str, **arguments: object) -> None:
        """It does not wait for the reply."""
        assert self.process.stdin
        self.process.stdin.write(json.dumps({"do": do, **arguments}, default=str).encode() + b"\n")
        self.process.stdin.flush()

    def __call__(self, do: str, **arguments: object) -> Any:
        self.send(do, **arguments)
        assert self.process.stdout
        line = self.process.stdout.readline()
        while line.startswith(b"INFO: "):  # the GPU accelerator writes some of its log to standard output
            line = self.process.stdout.readline()
        return json.loads(line, object_hook=_with_text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()


def _with_text(fields: dict[str, Any]) -> dict[str, Any]:
    texts = {key: base64.b64decode(value).decode() for key, value in fields.items() if isinstance(value, str)}
    return fields | texts
