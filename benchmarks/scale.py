"""The time and memory that a published size takes to export and to run, with random weights: --model from shapes.py."""

import json
import os
import tempfile

from absl import app, flags

import everlite
from common import COMMAND, MODEL, THREADS, print_table, run, source, work_folder

WEIGHTS = flags.DEFINE_string("weights", "int8", "The type of the weights.")
PROMPT = flags.DEFINE_integer("prompt", 512, "Tokens in the prompt.")


def main(_: list[str]) -> None:
    checkpoint = source()
    with tempfile.TemporaryDirectory(dir=work_folder()) as scratch:
        os.environ["EVERLITE_HOME"] = f"{scratch}/home"
        bundle = f"{scratch}/bundle"
        export = run(*COMMAND, "export", checkpoint, "-o", bundle, f"--weights={WEIGHTS.value}", "--nocalibrate")
        options = ["-p", str(PROMPT.value), "-n", "32", "-r", "1", "-t", str(THREADS.value), "--json"]
        bench = run(*COMMAND, "bench", bundle, *options)
        (speed,) = json.loads(bench.output)
        size = everlite.describe_bundle(bundle).size / 1e6
    figures = size, export.seconds, export.megabytes, bench.megabytes, speed["prefill_rate"]
    row = [f"{MODEL.value}, {WEIGHTS.value}", *(f"{figure:,.0f}" for figure in figures), f"{speed['decode_rate']:.1f}"]
    print_table(["Shape", "Bundle, MB", "Export, s", "Its peak MB", "Peak MB to run", "Prefill", "Decode"], [row])


if __name__ == "__main__":
    app.run(main)
