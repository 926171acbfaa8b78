"""Lists the models in EVERLITE_HOME, with the megabytes of each bundle, of its packed weights and of its download.

Models may share the last two, so the total on standard error counts each file once.
"""

import sys

from absl import flags

import everlite
from everlite.common import home
from everlite_cli import disk, report

USAGE = ""


def define(values: flags.FlagValues) -> None:
    report.define_json(values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    bundles = {}
    for name in everlite.list_bundles():
        try:
            bundles[name] = everlite.describe_bundle(name)
        except everlite.Error as error:
            print(f"everlite: {name}: {error}", file=sys.stderr)
    downloads = disk.Downloads(bundles.values())
    rows = [
        {
            "name": name,
            "model_type": info.model_type,
            "megabytes": disk.megabytes(info.size),
            "kind": info.kind,
            "packed": disk.megabytes(disk.size_of(info.packed_path)),
            "download": disk.megabytes(downloads.size(downloads.of(info))),
        }
        for name, info in bundles.items()
    ]
    report.rows(rows, values.json)
    if values.json:
        return
    if not rows:
        print("No models yet. `everlite export MODEL` adds one.", file=sys.stderr)
    sys.stdout.flush()
    _print_total(downloads)


def _print_total(downloads: disk.Downloads) -> None:
    sizes = {"bundles": disk.size_of(home.home() / "models"), "packed": disk.size_of(home.home() / "packed")}
    sizes["other"] = sum(disk.size_of(home.home() / name) for name in ("packages", "sessions"))
    sizes["downloads in the hub's cache"] = downloads.size(downloads.snapshots)
    parts = [f"{name} {disk.spelled(size)}" for name, size in sizes.items() if disk.megabytes(size) > 0]
    if parts:
        total = disk.spelled(sum(sizes.values()))
        print(f"{total} on disk: {', '.join(parts)}. See `everlite prune --help`.", file=sys.stderr)
