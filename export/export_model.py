"""Exports a checkpoint and tries the result. Copy this file and adapt it.

python export/export_model.py --model HuggingFaceTB/SmolLM2-135M-Instruct --output smollm2
"""

import sys

from absl import app, flags, logging

import everlite
import everlite_export

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a checkpoint folder.")
OUTPUT = flags.DEFINE_string("output", None, "The bundle's folder. Default: in EVERLITE_HOME.")
WEIGHTS = flags.DEFINE_string("weights", "int8", "The type of the weights.")
PROMPT = flags.DEFINE_string("prompt", "The capital of France is", "Text for the exported model to continue.")


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError("name the checkpoint with --model", exitcode=2)
    logging.set_verbosity(logging.WARNING)  # absl would show a line for each request to the hub
    try:
        bundle = everlite_export.export(MODEL.value, OUTPUT.value, weights=WEIGHTS.value)
        print(f"Exported to {bundle}")
        with everlite.load(bundle) as model:
            print(PROMPT.value + model.generate(PROMPT.value, max_tokens=16).text)
    except everlite.Error as error:
        print(error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    app.run(main)
