"""Describes MODEL: a bundle's folder, or a name from `everlite list`."""

import dataclasses

from absl import flags

import everlite
from everlite_cli import report

USAGE = "MODEL"


def define(values: flags.FlagValues) -> None:
    report.define_json(values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    report.record(dataclasses.asdict(everlite.describe_bundle(arguments[0])), values.json)
