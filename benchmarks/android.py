"""The Android app's Java core on this machine's JVM, against the Python runtime. It needs a JDK, clang and lld."""

import sys
import tempfile
from pathlib import Path

from absl import app

import everlite
from common import CONTEXT, THREADS, exported, interleaved, print_machine, print_table

sys.path.append(str(Path(__file__).parents[1] / "tools"))
from jvm import Core

_MESSAGE = "Write a long story about a lighthouse keeper."
_TOKENS = 128


def main(_: list[str]) -> None:
    model = everlite.load(exported(), CONTEXT, threads=THREADS.value)
    with tempfile.TemporaryDirectory() as scratch, Core(Path(scratch)) as core:
        opened = core("open", bundle=model.path, context=CONTEXT, threads=THREADS.value)
        if "error" in opened:
            sys.exit(opened["error"])
        kernels = opened["kernels"]

        def java() -> float:
            core("clear")
            return float(core("answer", message=_MESSAGE, tokens=_TOKENS)["rate"])

        def python() -> float:
            result = model.session().generate([{"role": "user", "content": _MESSAGE}], _TOKENS, draft="off")
            return result.stats.decode_rate

        ours, base = interleaved({"Java": java, "Python": python}).values()
    print_table(["Tokens a second", "Java", "Python"], [["Decode", f"{ours:.0f} ({ours / base:.2f}x)", f"{base:.0f}"]])
    print(f"Kernels: {kernels or 'built-in'} in Java, {model.kernels} in Python.")
    print_machine()


if __name__ == "__main__":
    app.run(main)
