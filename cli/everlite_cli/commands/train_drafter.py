"""Trains a DFlash drafter for MODEL, a hub id or a checkpoint folder, on the model's own answers to some prompts.

If it is interrupted, the same command goes on from where it was. Use the result with `everlite export --drafter`.
"""

import dataclasses
from typing import Any

from absl import flags

import everlite
import everlite_export
from everlite_cli import models, report

USAGE = "MODEL"


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    prompts = 'A file with a prompt on each line, as text or as {"prompt": ...}. May be given several times.'
    flags.DEFINE_multi_string("prompts", None, prompts, **here)
    flags.DEFINE_float("minutes", 30, "Time for answering the prompts and training, together.", **here)
    flags.DEFINE_string("output", "drafter", "The checkpoint's folder.", short_name="o", **here)
    flags.DEFINE_integer("layers", 2, "The drafter's layers.", **here)
    flags.DEFINE_integer("block", 4, "Rows in a block: one more than the tokens that it drafts.", **here)
    models.define_revision(values)
    models.define_device(values)
    report.define_json(values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    if not values.prompts:
        raise everlite.Error("name a file of prompts with --prompts")
    options = {name: values[name].value for name in ("layers", "block", "revision", "device")}
    trained = everlite_export.train_drafter(arguments[0], values.prompts, values.output, values.minutes, **options)
    report.record(dataclasses.asdict(trained), values.json)
