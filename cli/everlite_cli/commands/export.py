"""Turns MODEL, a hub id, a hub URL or a checkpoint folder, into a bundle, and prints the bundle's path."""

import os
from typing import Any

from absl import flags

import everlite
import everlite_export
from everlite_cli import models, usage

USAGE = "MODEL [--calibrate [TEXT]]"

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    output = "The bundle's folder, or a .litertlm file. Default: in EVERLITE_HOME."
    flags.DEFINE_string("output", None, output, short_name="o", **here)
    flags.DEFINE_string("format", "bundle", "Or litertlm, for one file that LiteRT-LM runs.", **here)
    flags.DEFINE_integer("context", None, "Tokens in a litertlm's KV cache. Default: 2048.", short_name="c", **here)
    flags.DEFINE_string("weights", "int8", "The type of the weights: float32, int8 or int4.", **here)
    cache = "The type of the KV cache: float32 or int8. Default: int8, unless the weights are float32."
    flags.DEFINE_string("cache", None, cache, **here)
    calibrate = "Round with the help of TEXT, or of text that the model writes. int4 does unless given --nocalibrate."
    flags.DEFINE_bool("calibrate", None, calibrate, **here)
    flags.DEFINE_string("lora", None, "A PEFT adapter to merge in: a hub id or a folder.", **here)
    flags.DEFINE_string("drafter", None, "A DFlash drafter, for speculative decoding: a hub id or a folder.", **here)
    flags.DEFINE_list("drafter_without", [], "Parts of the drafter to switch off: norms, gate, windows.", **here)
    flags.DEFINE_string("device", "cpu", "Or gpu, to add the GPU's graphs. The bundle still runs on a CPU.", **here)
    models.define_revision(values)
    flags.DEFINE_string("chat_template", None, "A Jinja file, in place of the checkpoint's template.", **here)
    flags.DEFINE_string("system", None, "The system prompt of every chat that brings none.", **here)
    flags.DEFINE_string("system_file", None, "The same, from a text file.", **here)
    flags.DEFINE_float("temperature", None, "The default temperature; 0 is greedy.", **here)
    flags.DEFINE_alias("temp", "temperature", **here)
    values["temp"].help = "The same as --temperature."
    flags.DEFINE_integer("top_k", None, "The default for `run`'s --top-k.", **here)
    for name in ("top_p", "min_p", "repetition_penalty"):
        flags.DEFINE_float(name, None, f"The default for `run`'s {usage.spelled(name)}.", **here)


def _system(values: flags.FlagValues) -> str | None:
    system: str | None = values.system
    if values.system_file is None:
        return system
    if system is not None:
        raise everlite.Error("give --system or --system-file, not both")
    return everlite.read_text(values.system_file).strip()


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    if len(arguments) > 1 and os.path.isfile(arguments[0]):  # noqa: PTH113 (`--calibrate TEXT` came first)
        *texts, model = arguments
    else:
        model, *texts = arguments
    calibrate = values.calibrate
    if len(texts) > 1 or (texts and not calibrate):
        raise everlite.Error(f"there is one argument too many, {texts[-1]!r}; the output folder goes after -o")
    if texts:
        calibrate = texts[0]
    names = "weights", "cache", "lora", "drafter", "drafter_without", "format", "context", "revision", "device"
    options = {name: values[name].value for name in names}
    options["chat_template"] = values.chat_template
    options["system"] = _system(values)
    options["sampling"] = {name: values[name].value for name in _SAMPLING if values[name].value is not None}
    model, weights = models.split_weights(model, values.weights)
    if weights != values.weights and values["weights"].present:
        raise everlite.Error(f"the name says {weights}, and --weights says {values.weights}; give one")
    options["weights"] = weights
    print(everlite_export.export(model, values.output, calibrate=calibrate, **options))
