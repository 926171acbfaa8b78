"""Deletes models from EVERLITE_HOME, with their packed weights. A name without `:variant` means every variant."""

from absl import flags

import everlite

USAGE = "MODEL..."


def define(values: flags.FlagValues) -> None:
    """It has no flags of its own."""


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    for argument in arguments:
        for name in everlite.remove_bundle(argument):
            print(f"removed {name}")
