"""Chat templates, rendered in Jinja's sandbox with the settings and helpers that transformers gives them."""

import functools
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext

from everlite.common.errors import Error, first_line
from everlite.text import budget, sandbox

Message = Mapping[str, Any]
# A key of a system message that the caller did not write. A template that has a system prompt from an export keeps it.
ADDED_FOR_TOOLS = "added_for_tools"


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and prints its body unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(reason: str) -> NoReturn:
    raise Error(f"the model's chat template refuses these messages: {' '.join(str(reason).split()):.300}")


def _today(form: str) -> str:
    if len(form) > 64 or any(character.isdigit() for character in form):
        raise OverflowError("it formats too wide a date")
    return datetime.now().strftime(form)


class ChatTemplate:
    def __init__(self, source: str | None, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self.special_tokens = special_tokens

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        if self.source is None:
            raise Error("this model has no chat template; give it plain text (--raw)")
        environment = sandbox.Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.globals.update(raise_exception=_refuse, strftime_now=_today)
        return environment.metered(self.source)

    def compiles(self) -> bool:
        try:
            with budget.limited([]):
                return bool(self._compiled)
        except Exception:  # as in `render`
            return False

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **self.special_tokens}
        try:
            with budget.limited([messages, variables]):
                return self._compiled.render({**defaults, **variables, "messages": messages})
        except Error:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise Error(f"the model's chat template failed: {first_line(error)}") from None


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def checked_messages(messages: object) -> list[Message]:
    """Copies of the messages, with content given as parts or as None turned into a string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise Error("a chat must be a list of at least one message")
    checked: list[Message] = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise Error(f'message {index} must look like {{"role": "user", "content": "..."}}, not {message!r:.40}')
        content = message.get("content")
        if content is None and message["role"] == "assistant":
            content = ""
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise Error(f"the content of message {index} must be text, or a list of text parts")
        checked.append({**message, "content": content})
    return checked
