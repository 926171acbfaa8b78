"""Prints a vector for each TEXT, or for each line of standard input, as one JSON list to a line."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

import everlite
from everlite.common import files
from everlite.common.errors import file_errors
from everlite_cli import models

USAGE = "MODEL [TEXT...]"


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("file", None, "Read the texts from this file's lines.", short_name="f", **here)
    flags.DEFINE_string("output", None, "Write one float32 array to this .npy file instead.", short_name="o", **here)
    flags.DEFINE_string("prompt_name", None, "Which of the model's prompts goes first. `show` lists them.", **here)
    flags.DEFINE_string("prompt", None, "Text to go first instead, such as 'query: '.", **here)
    flags.DEFINE_integer("dimensions", None, "Keep only the first so many channels.", **here)
    context = "Most tokens in a text; a longer one is cut. Default: the model's limit."
    flags.DEFINE_integer("context", None, context, short_name="c", **here)
    models.define_threads(values)
    models.define_revision(values)


def _texts(given: list[str], file: str | None) -> list[str]:
    """Blank lines count, so that vectors and lines have the same numbers."""
    if given == ["-"]:  # standard input, as for `run`
        given = []
    if given and file is not None:
        raise everlite.Error("give texts or --file, not both")
    for name in filter(os.path.isfile, given):
        print(f"everlite: warning: {name} is taken as a text; --file reads a file", file=sys.stderr)
    if given:
        return given
    if file is None and sys.stdin.isatty():
        raise everlite.Error("there is no text; give some as arguments, in a --file, or on standard input")
    text = everlite.read_text(sys.stdin.buffer if file is None else file)
    return text.removesuffix("\n").split("\n") if text else []


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    name, *given = arguments
    if values.output is not None and not values.output.endswith(".npy"):
        raise everlite.Error(f"--output must end in .npy, not {values.output!r:.60}; for JSON, redirect the output")
    texts = _texts(given, values.file)
    bundle = models.of_kind("embedding", name, revision=values.revision)
    with models.load_embedding(bundle, context=values.context, threads=values.threads) as model:
        vectors = model.embed(texts, prompt_name=values.prompt_name, prompt=values.prompt, dimensions=values.dimensions)
    if values.output is None:
        for vector in vectors:
            print(json.dumps(vector.tolist()))
        return
    with file_errors(f"write {values.output}"), files.replacing(Path(values.output)) as new, new.open("wb") as file:
        np.save(file, vectors)
