"""Answers PROMPT, standard input and the files of -f, alone or together; with none of them, opens a chat.

MODEL is a bundle, or a .litertlm, .task or .tflite file. A checkpoint folder or a hub id is exported on first use.
"""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from absl import flags

import everlite
from everlite.common import home
from everlite_cli import models, pipes, settings
from everlite_cli.conversation import Conversation

USAGE = "MODEL [PROMPT] [-]"

_PIPE_WAIT_SECONDS = 0.2
_DROPS_IN_CONTEXT = 16  # by default


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    file = "A text file that goes before PROMPT. On a terminal, with no PROMPT, it is the first message of a chat."
    flags.DEFINE_multi_string("file", None, file, short_name="f", **here)
    flags.DEFINE_string("system", None, "The system prompt.", **here)
    flags.DEFINE_bool("raw", False, "Continue the text as it is, with no chat template.", **here)
    settings.define(values)
    session = "Resume the conversation in this file, with its context, keep and drop, and save it after each answer."
    flags.DEFINE_string("session", None, session, **here)
    history = "On by default; with --nohistory, what is typed in a chat is not kept in EVERLITE_HOME."
    flags.DEFINE_bool("history", True, history, **here)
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


def _piped_text(words: list[str], documents: list[str]) -> str:
    if "-" in words or not (words or documents):
        return everlite.read_text(sys.stdin.buffer)
    return _waiting_text()


def _document(file: str) -> str:
    text = everlite.read_text(file)
    if not text.strip():
        raise everlite.Error(f"{file} is empty")
    return text


def _prompt(texts: list[str], words: list[str], raw: bool) -> str:
    """The texts that were read, then PROMPT."""
    if not raw:
        texts = [text.rstrip("\n") for text in texts]
    prompts = [word for word in words if word != "-"]
    text = "\n\n".join(part for part in (*texts, *prompts) if part)
    if not text.strip():
        raise everlite.Error("the prompt is empty; give one as an argument or on standard input")
    return text


def _saved(values: flags.FlagValues) -> everlite.SessionInfo | None:
    if not values.session:
        return None
    file = Path(values.session)
    if not file.exists() or not file.stat().st_size:
        return None
    return everlite.describe_session(file)


def _choose_rule(values: flags.FlagValues, bundle: Path, saved: everlite.SessionInfo | None) -> None:
    """Sets the context, keep and drop that the flags leave open: as the session has them, or for this machine."""
    limit = everlite.describe_bundle(bundle).max_context
    if values.context == 0:
        values.context = limit
    if not saved:
        if values.context is None:
            values.context = everlite.fitting_context(bundle, device=values.device)
        return
    if values.context is None:
        values.context = min(saved.context, limit)
    if not values["keep"].present:
        values.keep = saved.keep
    follows_context = values.context != saved.context and saved.drop == max(1, saved.context // _DROPS_IN_CONTEXT)
    if values.drop is None and not follows_context:
        values.drop = saved.drop


def _load(name: str, values: flags.FlagValues, saved: everlite.SessionInfo | None) -> everlite.Model:
    bundle = models.of_kind("text", name, values.tokenizer, values.revision, values.device)
    _choose_rule(values, bundle, saved)
    if os.path.isfile(name):  # noqa: PTH113 (pathlib's raises on a name that is too long)
        return models.load(name, values)  # --checkpoint applies to the file
    return models.load(str(bundle), values, revision=None)


def _chat(conversation: Conversation, values: flags.FlagValues, documents: list[str]) -> None:
    from everlite_cli import chat

    first = None
    if documents:
        first = _prompt(documents, [], conversation.raw)
    history = None
    if values.history:
        history = home.home() / "history"
    chat.converse(conversation, first, history)


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    name, *words = arguments
    if len(words) - words.count("-") > 1:
        raise everlite.Error("there is more than one prompt; put a prompt that has spaces in quotes")
    files = values.file or []
    documents = [_document(file) for file in files if file != "-"]
    if "-" in files:
        words.append("-")
    chosen = settings.from_flags(values)
    saved = _saved(values)
    tells_context = not values.context and not values.quiet

    with _load(name, values, saved) as model, ExitStack() as stack:
        raw = values.raw or not everlite.describe_bundle(model.path).chat
        if raw and values.system is not None:
            raise everlite.Error("--system needs a chat template, which --raw and base models do without")
        conversation = Conversation(
            model,
            chosen,
            draft=models.draft(values, stack),
            raw=raw,
            system=values.system,
            file=Path(values.session) if values.session else None,
            quiet=values.quiet,
            tells_context=tells_context,
        )
        if saved:
            conversation.load(saved)
        if not words and sys.stdin.isatty() and (sys.stdout.isatty() or not documents):
            _chat(conversation, values, documents)
        else:
            conversation.answer(_prompt([_piped_text(words, documents), *documents], words, raw))
