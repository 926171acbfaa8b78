"""Runs Bazel 7 with no registry: python tools/offline_bazel.py test //:test_eviction

Empty repositories stand in for the dependencies, which come from the environment of the Python that runs this script.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fetch import ROOT

_FORWARDS = "".join(f"{rule} = native.{rule}\n" for rule in ("py_binary", "py_library", "py_test"))


def _nothing(*functions: str) -> str:
    return "".join(f"def {name}(**_):\n    pass\n" for name in functions)


def _stand_ins() -> dict[str, str]:
    files = {
        "rules_python/python/BUILD": "",
        "rules_python/python/defs.bzl": _FORWARDS,
        "rules_cc/cc/BUILD": "",
        "rules_cc/cc/defs.bzl": "".join(
            f"{r} = native.{r}\n" for r in ("cc_binary", "cc_library", "cc_toolchain", "cc_toolchain_suite")
        ),
        "rules_java_builtin/java/BUILD": "",
        "rules_java_builtin/java/defs.bzl": "",
        "rules_java_builtin/toolchains/BUILD": "",
        "rules_java_builtin/toolchains/local_java_repository.bzl": _nothing("local_java_repository"),
        "rules_java_builtin/toolchains/jdk_build_file.bzl": 'JDK_BUILD_TEMPLATE = ""',
        "rules_java_builtin/java/repositories.bzl": _nothing("rules_java_dependencies", "rules_java_toolchains"),
    }
    # Only the packages in the lock file exist, as in the real hub.
    for name in re.findall(r"^([\w.-]+)==", (ROOT / "tools/requirements.txt").read_text(), re.MULTILINE):
        name = re.sub(r"[-.]", "_", name.lower())
        files[f"pypi/{name}/BUILD"] = f'py_library(name = "{name}", visibility = ["//visibility:public"])\n'
    return files


def main(command: str = "help", *arguments: str) -> int:
    bazel = shutil.which("bazel")
    if not bazel:
        sys.exit("bazel is not on the PATH")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path, text in _stand_ins().items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        options = ["--noenable_bzlmod", "--noincompatible_use_python_toolchains", f"--python_path={sys.executable}"]
        options.append("--experimental_convenience_symlinks=ignore")
        options.append(f"--sandbox_add_mount_pair={sys.prefix}")  # it may be in /tmp, which the sandbox hides
        for repository in folder.iterdir():
            (repository / "WORKSPACE").touch()
            options.append(f"--override_repository={repository.name}={repository}")
        jvm = Path(bazel).parents[1] / "lib/jvm"  # where conda-forge puts it
        environment = dict(os.environ)
        if jvm.exists():
            environment["JAVA_HOME"] = str(jvm)
        return subprocess.call([bazel, "--batch", command, *options, *arguments], cwd=ROOT, env=environment)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
