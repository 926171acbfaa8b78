"""Deletes models from EVERLITE_HOME, with their packed weights. A name without `:variant` means every variant.

Downloads stay in the hub's cache until `everlite prune --downloads`.
"""

import sys

from absl import flags

import everlite
from everlite_cli import disk

USAGE = "MODEL..."


def define(values: flags.FlagValues) -> None:
    """It has no flags of its own."""


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    before = disk.installed()
    for argument in arguments:
        for name in everlite.remove_bundle(argument):
            print(f"removed {name}", flush=True)
    downloads = disk.Downloads(before)
    size = downloads.size(snapshot for info in before if not info.path.exists() for snapshot in downloads.of(info))
    if size:
        print(f"{disk.spelled(size)} of downloads stay; `everlite prune --downloads` deletes them.", file=sys.stderr)
