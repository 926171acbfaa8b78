"""Runs one of our functions in a process of its own, for native code that may crash."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from everlite.common.errors import Error, file_errors


class Finished(NamedTuple):
    status: int
    output: str
    log: str  # its standard error


def run_function(function: Callable[..., None], arguments: Sequence[object], seconds: float) -> Finished:
    """`function` is at the top of its module, and the arguments pass as JSON."""
    code = f"import json, sys, {function.__module__} as module; module.{function.__name__}(*json.loads(sys.argv[1]))"
    command = [sys.executable, "-P", "-c", code, json.dumps(arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"}
    try:
        with file_errors("start a second Python process"):
            child = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=seconds, check=False
            )
    except subprocess.TimeoutExpired:
        raise Error(f"the GPU gave no answer in {seconds:.0f} s") from None
    return Finished(child.returncode, child.stdout.decode(errors="replace"), child.stderr.decode(errors="replace"))
