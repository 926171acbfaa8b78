"""Turns MODEL, a hub id or a checkpoint folder, into a bundle, and prints the bundle's path."""

from typing import Any

from absl import flags

import everlite_export

USAGE = "MODEL"


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("output", None, "The bundle's folder. Default: in EVERLITE_HOME.", short_name="o", **here)
    flags.DEFINE_string("weights", "int8", "The type of the weights: float32 or int8.", **here)
    cache = "The type of the cache: float32 or int8. Default: int8, unless the weights are float32."
    flags.DEFINE_string("cache", None, cache, **here)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    print(everlite_export.export(arguments[0], values.output, values.weights, values.cache))
