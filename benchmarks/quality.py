"""Exports a model in each quantisation, and measures it against float32 with `everlite eval`."""

import json
import sys

from absl import app, flags

import everlite
from common import COMMAND, MODEL, print_table, run, work_folder

TEXT = flags.DEFINE_string("text", None, "The text to score: H. G. Wells, The Time Machine.", required=True)

EXPORTS = {
    "float32": ["--weights=float32"],
    "int8": [],
    "int8-calibrated": ["--calibrate"],
    "int4": ["--weights=int4"],
}
TARGETS = {"int8": (0.005, 150), "int8-calibrated": (0.0035, 150), "int4": (0.11, 95)}  # the most KL, and MB


def main(_: list[str]) -> None:
    rows = []
    folders = {name: work_folder() / f"{MODEL.value.split('/')[-1]}-{name}" for name in EXPORTS}
    for name, options in EXPORTS.items():
        cost = run(*COMMAND, "export", MODEL.value, "-o", folders[name], *options)
        if name == "float32":
            continue
        scoring = ["eval", str(folders[name]), str(TEXT.value), f"--reference={folders['float32']}", "--json"]
        output = run(*COMMAND, *scoring).output
        report = json.loads(output[output.index("{") :])
        megabytes = everlite.describe_bundle(folders[name]).size / 1e6
        if MODEL.value == MODEL.default and (report["kl"] > TARGETS[name][0] or megabytes > TARGETS[name][1]):
            sys.exit(f"{name} has a KL of {report['kl']:.4f} and {megabytes:.0f} MB; its targets are {TARGETS[name]}")
        rows.append(
            [
                name,
                f"{report['kl']:.4f} ± {report['kl_error']:.4f}",
                f"{report['same_top_token']:.1%}",
                f"{report['perplexity']:.2f} (float32: {report['reference_perplexity']:.2f})",
                f"{megabytes:.0f}",
                f"{cost.seconds:.0f} s, {cost.megabytes:.0f} MB",
            ]
        )
        print(*rows[-1], file=sys.stderr)
    print_table([MODEL.value, "Mean KL", "Same top token", "Perplexity", "MB", "Export"], rows)


if __name__ == "__main__":
    app.run(main)
