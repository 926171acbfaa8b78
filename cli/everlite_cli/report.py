"""Prints results for people, or as JSON."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from absl import flags

from everlite.common import files
from everlite.common.errors import file_errors


def define_json(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("json", False, "Print JSON.", flag_values=values)


def _cell(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_cell(item)}" for key, item in value.items())
    if isinstance(value, float):
        return f"{value:.5g}"
    if value is None:
        return "-"
    return str(value)


def _print_table(table: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def record(values: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        print(json.dumps(values, indent=1, default=str))
    else:
        _print_table([[key.replace("_", " "), _cell(value)] for key, value in values.items()])


def rows(records: Sequence[Mapping[str, object]], as_json: bool) -> None:
    if as_json:
        print(json.dumps(records, indent=1, default=str))
    elif records:
        heading = [key.replace("_", " ").upper() for key in records[0]]
        _print_table([heading, *([_cell(value) for value in row.values()] for row in records)])


def write_file(path: Path, text: str) -> None:
    """Whole, or not at all."""
    with file_errors(f"write {path}"), files.replacing(path) as partial:
        partial.write_text(text, "utf-8", "replace")
