"""Lists the models in EVERLITE_HOME."""

import sys

from absl import flags

import everlite
from everlite_cli import report

USAGE = ""


def define(values: flags.FlagValues) -> None:
    report.define_json(values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    rows = []
    for name in everlite.list_bundles():
        try:
            info = everlite.describe_bundle(name)
            megabytes = round(info.size / 1e6, 1)
            rows.append({"name": name, "model_type": info.model_type, "megabytes": megabytes, "kind": info.kind})
        except everlite.Error as error:
            print(f"everlite: {name}: {error}", file=sys.stderr)
    if not rows and not values.json:
        print("No models yet. `everlite export MODEL` adds one.", file=sys.stderr)
    report.rows(rows, values.json)
