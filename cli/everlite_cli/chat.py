"""The interactive chat, and its commands."""

import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import everlite
from everlite.common.errors import file_errors
from everlite_cli import editor, fences, settings, usage
from everlite_cli.conversation import Conversation
from everlite_cli.terminal import note

_GREETING = "Ctrl-C stops an answer; Ctrl-D or /exit leaves; /help lists the commands."
_HELP = '''\
/set [NAME VALUE]  Show the settings, or change one, as in /set temp 0.7
/system [TEXT]     Show the system prompt, or change it
/undo              Take back the last message and its answer
/pin, /unpin       Never forget anything so far; let it go again
/save FILE         Save the conversation
/load FILE         Go on with a saved one
/clear             Start again
/exit              Leave, as Ctrl-D does

A paste is one message. Alt-Enter starts a new line; """ opens and closes more.
Put a space before a message that would be taken for a command.
Ctrl-C stops an answer, and Ctrl-R searches the history.\
'''
_COMMAND = re.compile(r"(/[a-zA-Z?]+)(\s.*)?", re.DOTALL)


def _unquoted(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" and text[0] not in text[1:-1]:
        return text[1:-1]
    return text


def _first_word(text: str) -> tuple[str, str]:
    word, _, rest = text.partition(" ")
    return word, rest.strip()


def _show_settings(conversation: Conversation) -> None:
    for name, value in conversation.settings.items():
        shown = "default" if value is None else json.dumps(value, ensure_ascii=False)
        note(f"{name.replace('_', '-'):<20}{shown}")


def _set(conversation: Conversation, argument: str) -> None:
    word, text = _first_word(argument.removeprefix("parameter "))  # ollama's spelling
    if not word:
        _show_settings(conversation)
        return
    if word == "system":
        _system(conversation, text)
        return
    name = word.lstrip("-").replace("-", "_")
    name = settings.SYNONYMS.get(name, name)
    if name in ("context", "num_ctx", "keep", "drop"):
        raise everlite.Error(f"{word} is fixed while the model is loaded; /save FILE, then run with --session FILE")
    if name not in settings.NAMES:
        known = [name.replace("_", "-") for name in settings.NAMES]
        raise everlite.Error(f"there is no setting {word!r:.40}; {usage.suggestion(word, known)}/set lists them")
    changed = conversation.settings | {name: settings.parsed(name, _unquoted(text))}
    options = settings.options(changed)
    max_tokens = options.pop("max_tokens")
    if max_tokens is not None and max_tokens < 0:
        raise everlite.Error("max-tokens must be 0 or more, or -1 for no limit")
    conversation.model.encode_prompt("a", **options)  # refuses a value now, and not at the next message
    conversation.settings = changed
    note(f"Set {name.replace('_', '-')}.")


def _system(conversation: Conversation, argument: str) -> None:
    if conversation.raw:
        raise everlite.Error("a system prompt needs a chat template, which --raw and base models do without")
    if not argument:
        note(conversation.system_prompt() or "There is no system prompt, but for any in the model's template.")
        return
    conversation.system = _unquoted(fences.unfenced(argument))
    note("The system prompt applies from the next message.")


def _file(command: str, argument: str) -> Path:
    if not argument or "\n" in argument:
        raise everlite.Error(f"{command} takes the name of a file")
    return Path(os.path.expanduser(_unquoted(argument)))  # noqa: PTH111 (pathlib's raises for an unknown user)


def _save(conversation: Conversation, argument: str) -> None:
    file = _file("/save", argument)
    with file_errors(f"write {file}"):
        is_taken = file.exists() and file.stat().st_size > 0
    if is_taken:
        try:
            everlite.describe_session(file)
        except everlite.Error:
            raise everlite.Error(f"{file} exists and is not a saved session; give another name") from None
    conversation.session.save(file)
    note(f"Saved {len(conversation.session.tokens)} tokens in {file}.")


def _load(conversation: Conversation, argument: str) -> None:
    conversation.load(everlite.describe_session(_file("/load", argument)))
    conversation.system = None
    _say_resumed(conversation)


def _say_resumed(conversation: Conversation) -> None:
    note(f"Resuming after {len(conversation.session.tokens)} tokens.")
    conversation.tell_forgotten(everything=True)


def _undo(conversation: Conversation) -> None:
    conversation.undo()
    note("Took back the last message and its answer.")


def _pin(conversation: Conversation) -> None:
    conversation.session.pin()
    conversation.keep()
    note(f"Pinned {conversation.session.pinned} tokens of the context's {conversation.model.context}.")


def _unpin(conversation: Conversation) -> None:
    if not conversation.session.pinned:
        raise everlite.Error("nothing is pinned")
    conversation.session.unpin()
    conversation.keep()
    note("Unpinned.")
    conversation.tell_forgotten()


def _help(_: Conversation) -> None:
    note(_HELP)


def _exit(_: Conversation) -> None:
    raise EOFError


_WITH_ARGUMENT: dict[str, Callable[[Conversation, str], None]] = {
    "/set": _set,
    "/system": _system,
    "/save": _save,
    "/load": _load,
}
_ALONE: dict[str, Callable[[Conversation], None]] = {
    "/undo": _undo,
    "/pin": _pin,
    "/unpin": _unpin,
    "/clear": Conversation.clear,
    "/help": _help,
    "/?": _help,
    "/exit": _exit,
    "/quit": _exit,
    "/bye": _exit,
}


def _obey(conversation: Conversation, typed: str) -> None:
    """An unknown word after a slash is a mistake, unless it is a path or opens a paste."""
    match = _COMMAND.fullmatch(typed)
    command = match[1] if match else ""
    argument = typed.removeprefix(command).strip()
    remedy = "put a space before it to send it as a message"
    if command in _WITH_ARGUMENT:
        _WITH_ARGUMENT[command](conversation, argument)
    elif command in _ALONE and argument:
        raise everlite.Error(f"{command} takes nothing after it; {remedy}")
    elif command in _ALONE:
        _ALONE[command](conversation)
    elif command and "\n" not in argument and not os.path.exists(command):  # noqa: PTH110 (pathlib's can raise)
        close = usage.suggestion(command.lower(), [*_WITH_ARGUMENT, *_ALONE])
        raise everlite.Error(f"unknown command {command:.40}; {close}See /help, or {remedy}")
    elif fences.unfenced(typed):
        conversation.answer(fences.unfenced(typed))


@contextmanager
def _going_on() -> Iterator[None]:
    """Neither Ctrl-C nor a mistake ends the chat."""
    try:
        yield
    except KeyboardInterrupt:
        print(file=sys.stderr)
    except everlite.Error as error:
        note(f"everlite: {error}")


def converse(conversation: Conversation, first_message: str | None, history_file: Path | None) -> None:
    warnings.simplefilter("always", everlite.ContextWarning)  # Python would give the same words only once
    note(_GREETING)
    conversation.tell_context()
    if conversation.session.tokens:
        _say_resumed(conversation)
    if first_message:
        with _going_on():
            conversation.answer(first_message)
    with editor.opened(history_file) as prompts, suppress(EOFError):
        while True:
            with _going_on():
                _obey(conversation, prompts.prompt())
