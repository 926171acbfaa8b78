"""How `run` writes its answers: the flags, which `/set` changes in a chat."""

import json
from collections.abc import Mapping
from typing import Any

from absl import flags

import everlite

_NUMBERS = {
    "top_p": "Sample from the likeliest tokens that make up this much probability.",
    "min_p": "Leave out tokens less than this share as likely as the best.",
    "repetition_penalty": "Divides the scores of tokens in the context; 1 is off.",
    "presence_penalty": "Subtracted from the score of each token already in the answer.",
    "frequency_penalty": "Subtracted once for each time a token is in the answer.",
}
_AS_OPTIONS = ["top_k", *_NUMBERS, "seed", "max_tokens", "stop", "ignore_stop_tokens"]  # the same names as in Python
NAMES = ["temp", *_AS_OPTIONS, "json", "json_schema"]
SYNONYMS = {
    "temperature": "temp",
    "n": "max_tokens",
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}
_SWITCHES = {"": "true", "on": "true", "off": "false"}


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_integer("max_tokens", 1024, "Most tokens in an answer; -1 for no limit.", short_name="n", **here)
    flags.DEFINE_float("temp", None, "Temperature; 0 is greedy. Sampling defaults come from the checkpoint.", **here)
    flags.DEFINE_alias("temperature", "temp", **here)
    values["temperature"].help = "The same as --temp."
    flags.DEFINE_integer("top_k", None, "Sample from this many of the likeliest tokens; 0 is all.", **here)
    for name, text in _NUMBERS.items():
        flags.DEFINE_float(name, None, text, **here)
    flags.DEFINE_integer("seed", None, "Makes sampling repeatable.", **here)
    flags.DEFINE_multi_string("stop", None, "End the answer before this text. May be given several times.", **here)
    flags.DEFINE_bool("ignore_stop_tokens", False, "Write on past the model's own end of text.", **here)
    flags.DEFINE_bool("json", False, "Hold the answer to be a JSON object.", **here)
    flags.DEFINE_string("json_schema", None, "Hold the answer to a JSON schema: a file, or the schema itself.", **here)


def _schema(argument: str) -> object:
    try:
        if argument.lstrip().startswith("{"):
            return json.loads(argument)
        return json.loads(everlite.read_text(argument))
    except (ValueError, RecursionError) as error:
        raise everlite.Error(f"--json-schema is not valid JSON: {error}") from None


def from_flags(values: flags.FlagValues) -> dict[str, Any]:
    """By name. A schema's file is read now, and not again."""
    settings = {name: values[name].value for name in NAMES}
    if settings["json_schema"] is not None:
        settings["json_schema"] = _schema(settings["json_schema"])
    return settings


def parsed(name: str, text: str) -> Any:
    """One setting's value, spelled as for its flag; `default` is what it has without the flag."""
    values = flags.FlagValues()
    define(values)
    flag = values[name]
    if flag.boolean:
        text = _SWITCHES.get(text, text)
    if text != "default":
        try:
            flag.parse(text)
        except flags.Error:
            raise everlite.Error(f"{text!r:.40} is not a value for {name.replace('_', '-')}") from None
    return from_flags(values)[name]


def options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `Session.stream`, but for the prompt and the draft."""
    chosen = {name: settings[name] for name in _AS_OPTIONS}
    chosen["temperature"] = settings["temp"]
    if settings["max_tokens"] == -1:
        chosen["max_tokens"] = None
    if settings["json_schema"] is not None:
        chosen["json_schema"] = settings["json_schema"]
    elif settings["json"]:
        chosen["json_schema"] = {"type": "object"}
    return chosen
