"""Rewrites a chat template for LiteRT-LM.

LiteRT-LM never reads a token twice. For each turn it renders the history, renders it again with the new message, and
feeds the model the difference. So the first text must be a prefix of the second, and must end where the model stopped.
Its Jinja is a dialect too: `none` is not none there, and most of Python's methods are missing.

A checkpoint's template is therefore run here, on marked messages, to find the markup between each two roles. What is
packed is that table and a loop over it.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from everlite import Error
from everlite.text.template import ChatTemplate

_TEXT_MARK = "\ue000"
_DATE_MARK = "\ue001"  # on both sides of a date's format
_DATE = datetime(2026, 1, 1)
_START = "start"
_ANSWER = "answer"  # the generation prompt
_END = "end"  # of a rendering with no generation prompt
_ROLES = ("system", "user", "assistant")
_LEADING_TO = {_START: [], "system": ["system"], "user": ["user"], "assistant": ["user", "assistant"]}
_CHECKED_CHATS = [["user"], ["user", "assistant", "user"], ["user", "assistant", "user", "assistant", "user"]]

# LiteRT-LM hands a template each content as a list of parts, and a checkpoint's template expects text.
_AS_TEXT = (
    "{%- set _text = namespace(messages=[]) -%}{%- for m in messages -%}"
    "{%- set _content = m.content if m.content is string else (m.content or []) | map(attribute='text') | join('') -%}"
    "{%- set _text.messages = _text.messages + [dict(m, content=_content)] -%}"
    "{%- endfor -%}{%- set messages = _text.messages -%}"
)
_LOOP = """
{%- if tools -%}{{ raise_exception('this file has no template for tools') }}{%- endif -%}
{%- set last = namespace(role='start') -%}
{%- for message in messages -%}
  {%- set role = 'assistant' if message.role == 'model' else message.role -%}
  {%- if role not in markup[last.role] -%}
    {{ raise_exception('the chat template takes no ' ~ role ~ ' message after ' ~ last.role) }}
  {%- endif -%}
  {%- set text = message.content.lstrip() if role in strip_left else message.content -%}
  {%- set text = text.rstrip() if role in strip_right else text -%}
  {{ markup[last.role][role] }}{{ text }}
  {%- set last.role = role -%}
{%- endfor -%}
{{ markup[last.role]['answer' if add_generation_prompt else 'end'] }}"""


@dataclass
class _Format:
    markup: dict[str, dict[str, str]]  # [a role or _START][the next role, _ANSWER or _END]
    strip_left: list[str]  # the roles whose messages lose the white space on that side
    strip_right: list[str]


@dataclass
class _Probe:
    """A template, with one setting of its variables."""

    template: ChatTemplate
    variables: Mapping[str, Any]

    def render(self, roles: Sequence[str], texts: Sequence[str], **variables: Any) -> str:
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        return self.template.render(messages, {**self.variables, **variables})

    def markup(self, roles: Sequence[str], padding: str = "") -> list[str]:
        """What comes before, between and after the messages."""
        texts = [f"{padding}{_TEXT_MARK}{index}{padding}" for index in range(len(roles))]
        rendered = self.render(roles, texts, strftime_now=lambda form: _DATE_MARK + form + _DATE_MARK)
        parts = re.split(rf"{_TEXT_MARK}(\d)", rendered)
        if parts[1::2] != [str(index) for index in range(len(roles))]:
            raise Error("the chat template loses, repeats or moves a message")
        return parts[::2]


def _ending_with_user(roles: list[str]) -> list[str]:
    """Templates treat the last answer specially, and some refuse a chat that has no question."""
    if roles[-1] == "user":
        return roles
    return [*roles, "user"]


def _through_stop(markup: str, stops: Sequence[str]) -> str:
    """The part of what follows an answer that the model writes itself."""
    ends = [markup.index(stop) + len(stop) for stop in stops if stop in markup]
    return markup[: min(ends, default=0)]


def _find_format(probe: _Probe, stops: Sequence[str]) -> _Format:
    found = _Format({role: {_END: ""} for role in _LEADING_TO}, [], [])
    for (previous, leading), role in itertools.product(_LEADING_TO.items(), _ROLES):
        with suppress(Error):  # it takes no such chat, and then neither does ours
            found.markup[previous][role] = probe.markup(_ending_with_user([*leading, role]))[len(leading)]
    for role in _ROLES:
        leading = _LEADING_TO[role]
        with suppress(Error):
            found.markup[role][_ANSWER] = probe.markup(leading)[-1]
        with suppress(Error):
            before, after = probe.markup(_ending_with_user(leading), "\t")[len(leading) - 1 : len(leading) + 1]
            if not before.endswith("\t"):
                found.strip_left.append(role)
            if not after.startswith("\t"):
                found.strip_right.append(role)

    after_answer = found.markup["assistant"]
    written = _through_stop(after_answer.get("user", ""), stops)
    found.markup["assistant"] = {role: text for role, text in after_answer.items() if text.startswith(written)}
    found.markup["assistant"][_END] = written
    return found


def _literal(text: str) -> str:
    """LiteRT-LM rewrites whatever looks like a method call, even inside a string."""
    return re.sub(r"\.(?=\w+\()", r"\\u002e", json.dumps(text, ensure_ascii=False))


def _expression(markup: str) -> str:
    terms = [_literal(part) for part in markup.split(_DATE_MARK)]  # text, a date's format, text, ...
    terms[1::2] = [f"strftime_now({form})" for form in terms[1::2]]
    return " ~ ".join(terms)


def _assignments(found: _Format, start: str) -> str:
    rows = []
    for previous, following in found.markup.items():
        if previous == _START:
            following = {role: text.removeprefix(start) for role, text in following.items()}
        entries = ", ".join(f"'{role}': {_expression(text)}" for role, text in following.items())
        rows.append(f"  '{previous}': {{{entries}}},\n")
    return (
        f"{{%- set markup = {{\n{''.join(rows)}}} -%}}\n"
        f"{{%- set strip_left = {found.strip_left} -%}}\n"
        f"{{%- set strip_right = {found.strip_right} -%}}\n"
    )


def _require_agreement(original: _Probe, rewritten: _Probe, start: str) -> None:
    for roles in _CHECKED_CHATS:
        texts = [f" Line {index}.\n\nÉ, <b> " for index in range(len(roles))]
        expected = original.render(roles, texts, strftime_now=_DATE.strftime)
        if start + rewritten.render(roles, texts, strftime_now=_DATE.strftime) != expected:
            raise Error("the chat template's markup depends on more than the roles of neighbouring messages")


def opens_with(template: ChatTemplate, start: str) -> bool:
    """Whether a chat begins with the start token. True if the template cannot tell."""
    try:
        return _Probe(template, {}).render(["user"], ["Hi"]).startswith(start)
    except Error:
        return True


def rewritten(template: ChatTemplate, start: str, stops: Sequence[str]) -> str:
    """Leaves out `start`, which LiteRT-LM puts first itself. Raises Error if no table can stand for the template."""
    settings: list[dict[str, bool]] = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
    unset, on, off = (_assignments(_find_format(_Probe(template, given), stops), start) for given in settings)
    table = unset
    if not unset == on == off:
        table = f"{{%- if enable_thinking is undefined -%}}\n{unset}"
        table += f"{{%- elif enable_thinking -%}}\n{on}{{%- else -%}}\n{off}{{%- endif -%}}\n"
    source = table + _AS_TEXT + _LOOP
    for given in settings:
        _require_agreement(_Probe(template, given), _Probe(ChatTemplate(source, {}), given), start)
    return source


def with_tokens(source: str, special_tokens: Mapping[str, str]) -> str:
    """The template as it is, defining the special tokens that it names."""
    named = {name: text for name, text in special_tokens.items() if name in source and name.isidentifier()}
    definitions = "".join(f"{{%- set {name} = {_literal(text)} -%}}" for name, text in named.items())
    return f"{definitions}{{{{- '' }}}}{source}"


def wrapped(source: str, special_tokens: Mapping[str, str]) -> str:
    """For a template that cannot be rewritten."""
    return _AS_TEXT + with_tokens(source, special_tokens)
