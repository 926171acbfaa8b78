"""Reads what is typed or pasted in a chat, with prompt_toolkit. That is slow to import, so only a chat imports this."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import ConditionalKeyBindings, KeyBindings, KeyBindingsBase, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.utils import is_dumb_terminal

from everlite_cli import fences

# Without bracketed paste, only time tells a pasted line end from Enter: nobody types the next key this soon.
PASTE_GAP_SECONDS = 0.05
MAX_HISTORY_CHARACTERS = 10_000  # of an entry in the file, which every chat reads whole
_PASTED_KEYS = (Keys.ControlM, Keys.ControlJ, Keys.Tab)  # beside plain characters


class _PrivateHistory(FileHistory):
    """Only its owner may read the file, and a chat goes on without it."""

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        if len(string) > MAX_HISTORY_CHARACTERS:
            return
        path = Path(os.fsdecode(self.filename))
        with suppress(OSError, UnicodeError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
            super().store_string(string)


def _insert_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


def _insert_tab(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\t")


def _enter(event: KeyPressEvent) -> None:
    if fences.is_open(event.current_buffer.text):
        _insert_line(event)
    else:
        event.current_buffer.validate_and_handle()


def _enter_and_more(event: KeyPressEvent) -> None:
    """A line end, with another key hard on its heels."""
    end, following = event.key_sequence
    keys = event.key_processor
    if following.key == Keys.CPRResponse:  # the terminal says where its cursor is; that is no key
        keys.feed_multiple([following, end], first=True)
        return
    keys.feed(following, first=True)
    if (end.key, following.key) == (Keys.ControlM, Keys.ControlJ):  # CRLF is one line end
        return
    if following.key in _PASTED_KEYS or not isinstance(following.key, Keys):
        _insert_line(event)
    else:
        _enter(event)


@Condition
def _keys_wait() -> bool:
    """A dumb terminal echoes only the last character of each change, so there every key must make its own."""
    return bool(get_app().key_processor.input_queue) and not is_dumb_terminal()


def _insert_run(event: KeyPressEvent) -> None:
    """Each change costs time in proportion to the text, so a paste's characters go in a line at a time."""
    waiting = event.key_processor.input_queue
    characters = [event.data]
    while waiting and not isinstance(waiting[0].key, Keys):
        characters.append(waiting.popleft().data)
    event.current_buffer.insert_text("".join(characters))


def _bindings() -> KeyBindingsBase:
    keys = KeyBindings()
    for end in (Keys.ControlM, Keys.ControlJ):
        keys.add(end)(_enter)
        keys.add(end, Keys.Any)(_enter_and_more)
    keys.add(Keys.Escape, Keys.ControlM)(_insert_line)  # Alt-Enter
    keys.add(Keys.Tab)(_insert_tab)
    keys.add(Keys.Any, filter=_keys_wait)(_insert_run)
    return ConditionalKeyBindings(keys, ~is_searching)


def _shorten_wait(_: object) -> None:
    """For the second key of a pair. On a dumb terminal each prompt has a new application, so once is not enough."""
    get_app().timeoutlen = PASTE_GAP_SECONDS


@contextmanager
def opened(history_file: Path | None) -> Iterator[PromptSession[str]]:
    """Its `prompt` raises KeyboardInterrupt at Ctrl-C and EOFError at Ctrl-D."""
    history: History = InMemoryHistory()
    if history_file:
        history = _PrivateHistory(history_file)
    with create_app_session(output=create_output(always_prefer_tty=True)):  # standard output may be a file
        session: PromptSession[str] = PromptSession(
            ">>> ",
            multiline=True,
            prompt_continuation=_continuation,
            key_bindings=_bindings(),
            history=history,
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            enable_suspend=True,
        )
        session.default_buffer.on_text_changed += _shorten_wait
        yield session


def _continuation(width: int, line: int, wraps: int) -> str:
    if wraps:
        return ""
    return "... "
