"""Describes MODEL: a bundle's folder, or a name from `everlite list`. It may also be the file of a saved session."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from absl import flags

import everlite
from everlite.common import advice
from everlite_cli import report

USAGE = "MODEL"

_OWN_FIELDS = {
    "text": {"max_context", "stop_tokens", "sampling", "chat", "drafter", "gpu"},
    "speech": {"lookaheads", "languages"},
    "embedding": {"max_context", "width", "prompts"},
}
_FOREIGN_SUFFIXES = (".litertlm", ".task", ".tflite")


def define(values: flags.FlagValues) -> None:
    report.define_json(values)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    (name,) = arguments
    if os.path.isfile(name):  # noqa: PTH113 (pathlib's raises on a name that is too long)
        report.record(_session(Path(name)), values.json)
        return
    fields = dataclasses.asdict(everlite.describe_bundle(name))
    if not values.json:  # scripts may read any field of any kind
        fields = _for_people(fields)
    report.record(fields, values.json)


def _session(file: Path) -> dict[str, Any]:
    advice.refuse_gguf_file(file)
    if file.suffix in _FOREIGN_SUFFIXES:
        raise everlite.Error(f"{file} is another exporter's file; run it once, and show its name in `everlite list`")
    return {"kind": "session", **dataclasses.asdict(everlite.describe_session(file))}


def _for_people(fields: dict[str, Any]) -> dict[str, Any]:
    others = set().union(*_OWN_FIELDS.values()) - _OWN_FIELDS[fields["kind"]]
    if not fields["lookaheads"]:  # Whisper has none
        others.add("lookaheads")
    shown = {key: value for key, value in fields.items() if key not in others}
    if "system" in shown["options"]:
        shown["options"]["system"] = repr(shown["options"]["system"])  # on one line
    return shown
