"""Answers PROMPT, or standard input, or both together; with neither, opens a chat.

MODEL is a bundle, or a .litertlm, .task or .tflite file. A checkpoint folder or a hub id is exported on first use.
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from absl import flags

import everlite
from everlite_cli import chat, models, pipes, terminal

USAGE = "MODEL [PROMPT] [-]"

_NUMBERS = {
    "top_p": "Sample from the likeliest tokens that make up this much probability.",
    "min_p": "Leave out tokens less than this share as likely as the best.",
    "repetition_penalty": "Divides the scores of tokens in the context; 1 is off.",
    "presence_penalty": "Subtracted from the score of each token already in the answer.",
    "frequency_penalty": "Subtracted once for each time a token is in the answer.",
}
_PIPE_WAIT_SECONDS = 0.2


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_integer("max_tokens", 1024, "Most tokens in an answer; -1 for no limit.", short_name="n", **here)
    flags.DEFINE_string("system", None, "The system prompt.", **here)
    flags.DEFINE_bool("raw", False, "Continue the text as it is, with no chat template.", **here)
    flags.DEFINE_float("temp", None, "Temperature; 0 is greedy. Sampling defaults come from the checkpoint.", **here)
    flags.DEFINE_alias("temperature", "temp", **here)
    values["temperature"].help = "The same as --temp."
    flags.DEFINE_integer("top_k", None, "Sample from this many of the likeliest tokens; 0 is all.", **here)
    for name, text in _NUMBERS.items():
        flags.DEFINE_float(name, None, text, **here)
    flags.DEFINE_integer("seed", None, "Makes sampling repeatable.", **here)
    flags.DEFINE_multi_string("stop", None, "End the answer before this text. May be given several times.", **here)
    flags.DEFINE_bool("ignore_stop_tokens", False, "Write on past the model's own end of text.", **here)
    flags.DEFINE_string("json_schema", None, "Hold the answer to a JSON schema: a file, or the schema itself.", **here)
    flags.DEFINE_string("session", None, "Resume the conversation in this file, and save it after each answer.", **here)
    flags.DEFINE_bool("quiet", False, "Print no statistics.", short_name="q", **here)
    models.define_draft(values)
    models.define_loading(values)


def _waiting_text() -> str:
    """Beside a PROMPT, a pipe that stays silent is taken for one that a parent process left open, and passed over."""
    if sys.stdin.isatty():
        return ""
    if pipes.stdin_is_silent(_PIPE_WAIT_SECONDS):
        print(
            "everlite: standard input is silent, so it is not read; add the argument - to wait for it", file=sys.stderr
        )
        return ""
    return everlite.read_text(sys.stdin.buffer)


def _prompt(words: list[str], raw: bool) -> str:
    """Standard input, then PROMPT."""
    prompts = [word for word in words if word != "-"]
    must_read = "-" in words or not prompts
    piped = everlite.read_text(sys.stdin.buffer) if must_read else _waiting_text()
    if not raw:
        piped = piped.rstrip("\n")
    text = "\n\n".join(part for part in (piped, *prompts) if part)
    if not text.strip():
        raise everlite.Error("the prompt is empty; give one as an argument or on standard input")
    return text


def _schema(argument: str) -> object:
    try:
        if argument.lstrip().startswith("{"):
            return json.loads(argument)
        return json.loads(everlite.read_text(argument))
    except (ValueError, RecursionError) as error:
        raise everlite.Error(f"--json-schema is not valid JSON: {error}") from None


def _options(values: flags.FlagValues) -> dict[str, Any]:
    """The arguments of `Session.stream`, but for the prompt and the draft."""
    names = [*_NUMBERS, "max_tokens", "top_k", "seed", "stop", "ignore_stop_tokens"]
    options = {name: values[name].value for name in names}
    options["temperature"] = values.temp
    if values.max_tokens == -1:
        options["max_tokens"] = None
    if values.json_schema is not None:
        options["json_schema"] = _schema(values.json_schema)
    return options


def _resume(model: everlite.Model, file: Path, raw: bool) -> everlite.Session:
    if not file.exists() or not file.stat().st_size:
        return model.session()
    session = model.restore(file)
    if session.tokens and raw and session.messages:
        raise everlite.Error(f"{file} holds a chat; leave out --raw")
    if session.tokens and not raw and not session.messages:
        raise everlite.Error(f"{file} holds plain text; add --raw")
    return session


def _conversation(session: everlite.Session, system: str | None, text: str) -> list[Any]:
    history = session.messages
    if system is not None:
        turns = [message for message in history if message["role"] != "system"]
        history = [{"role": "system", "content": system}, *turns]
    return [*history, {"role": "user", "content": text}]


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    name, *words = arguments
    if len(words) - words.count("-") > 1:
        raise everlite.Error("there is more than one prompt; put a prompt that has spaces in quotes")
    options = _options(values)

    def answer(session: everlite.Session, text: str) -> None:
        prompt = text if raw else _conversation(session, values.system, text)
        stream = session.stream(prompt, **options)
        try:
            terminal.show_answer(stream, values.quiet)
        finally:
            if values.session:
                session.save(Path(values.session))

    with models.load(name, values) as model, ExitStack() as stack:
        raw = values.raw or not everlite.describe_bundle(model.path).chat
        if raw and values.system is not None:
            raise everlite.Error("--system needs a chat template, which --raw and base models do without")
        options["draft"] = models.draft(values, stack)
        session = _resume(model, Path(values.session), raw) if values.session else model.session()
        if not words and sys.stdin.isatty():
            chat.converse(session, model.session, answer)
        else:
            answer(session, _prompt(words, raw))
