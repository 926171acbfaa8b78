"""How a model spells tool calls, learnt by rendering some and reading off the text between their parts.

Every known format is a name and then pairs of a key and a value, with fixed text in between. That holds for JSON too.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Call = tuple[str, Mapping[str, Any]]  # a name and arguments
Render = Callable[[Sequence[Call]], str | None]  # the text of an answer that makes them; None if it is refused

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
JSON_QUOTE = '"'
PYTHON_QUOTE = "'"

NAME = "probe_tool"
_OTHER_NAME = "other_tool"
# In alphabetical order, since some templates sort the keys.
_ARGUMENTS = {"key_a": "probe_text", "key_b": 7001, "key_c": 7002}
_PARTS = [NAME, "key_a", "probe_text", "key_b", "7001", "key_c", "7002"]


@dataclass(frozen=True)
class Ending:
    """What may follow the last part of a call."""

    closing: str  # ends the last call
    between: str | None  # leads to the next call's name; None if an answer has only one


@dataclass(frozen=True)
class CallSyntax:
    opening: str  # up to the first call's name
    first: str  # from a name to its first key
    value_open: str  # from a key to a value that is not a string
    string_open: str  # from a key to a string, or to its quote
    quote: str  # on both sides of a string. If it is empty, strings stand raw
    value_end: str  # follows every value, and so ends a raw string
    next: str  # from there to the next key
    ending: Ending  # from there too
    bare_ending: Ending  # from the name of a call with no arguments
    trailer: str = ""  # the template writes it after the calls, and so may the model

    @property
    def is_bare(self) -> bool:
        """Whether calls are plain JSON, which counts as a call only at the start of an answer."""
        return bool(re.match(r"\[?\s*\{", self.opening))

    @property
    def marker(self) -> str:
        """By which a call is known to have begun."""
        tag = re.match(TAG, self.opening)
        return tag[0] if tag else self.opening

    @property
    def literals(self) -> list[str]:
        endings = [self.ending.closing, self.ending.between, self.bare_ending.closing, self.bare_ending.between]
        fixed = [self.opening, self.first, self.value_open, self.string_open, self.quote, self.trailer]
        return [*fixed, self.value_end + self.next, *(self.value_end + text for text in endings if text)]

    def key(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False)[1:-1] if self.quote == JSON_QUOTE else name

    def write(self, calls: Sequence[Call]) -> str:
        """For a template that writes none itself. The values are JSON, which every such syntax takes."""
        text = self.opening
        for index, (name, arguments) in enumerate(calls):
            values = [
                self.key(key) + self.value_open + json.dumps(arguments[key], ensure_ascii=False) for key in arguments
            ]
            ending = self.ending if values else self.bare_ending
            text += name + (self.first if values else "") + self.next.join(values)
            text += ending.closing if index == len(calls) - 1 else ending.between or ""
        return text


def tagged_json(start: str, end: str) -> CallSyntax:
    def render(calls: Sequence[Call]) -> str:
        return "\n".join(start + json.dumps({"name": name, "arguments": arguments}) + end for name, arguments in calls)

    syntax = learn(render)
    assert syntax
    return syntax


def python_list(start: str, end: str) -> CallSyntax:
    def render(calls: Sequence[Call]) -> str:
        written = [f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})" for name, arguments in calls]
        return f"{start}[{', '.join(written)}]{end}"

    syntax = learn(render)
    assert syntax
    return syntax


def common_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (they are not paths)


def _gaps(text: str | None, parts: Sequence[str]) -> list[str] | None:
    """The text around the parts, if it has each of them once and in that order."""
    if text is None or any(text.count(part) != 1 for part in parts):
        return None
    match = re.fullmatch("(.*)" + "(.*)".join(map(re.escape, parts)) + "(.*)", text, re.DOTALL)
    return list(match.groups()) if match else None


def _between(render: Render, arguments: Mapping[str, Any], last_part: str) -> str | None:
    gaps = _gaps(render([(NAME, arguments), (_OTHER_NAME, {})]), [last_part, _OTHER_NAME])
    return gaps[1] if gaps else None


def learn(render: Render) -> CallSyntax | None:
    """None if the calls are left out, or are not of this form."""
    gaps = _gaps(render([(NAME, _ARGUMENTS)]), _PARTS)
    bare_gaps = _gaps(render([(NAME, {})]), [NAME])
    if not gaps or not bare_gaps:
        return None
    opening, first, string_open, after_string, value_open, after_value, _, closing = gaps
    quote = after_string.removesuffix(after_value)
    bare_closing = bare_gaps[1]
    between = _between(render, _ARGUMENTS, _PARTS[-1])
    bare_between = _between(render, {}, NAME)
    trailer = _trailer(closing, between, opening)
    value_end = "" if quote else common_start(after_value, closing, between or closing)
    delimiters = opening.strip(), first, value_open, after_value, closing, quote or value_end
    if not all(delimiters) or not string_open.endswith(quote):
        return None
    if between is None or bare_between is None:
        between = bare_between = None
    return CallSyntax(
        opening=opening.lstrip(),
        first=first,
        value_open=value_open,
        string_open=string_open.removesuffix(quote),
        quote=quote,
        value_end=value_end,
        next=after_value.removeprefix(value_end),
        ending=Ending(
            closing.removesuffix(trailer).removeprefix(value_end), between and between.removeprefix(value_end)
        ),
        bare_ending=Ending(bare_closing.removesuffix(trailer), bare_between),
        trailer=trailer,
    )


def _trailer(closing: str, between: str | None, opening: str) -> str:
    """Where each call is whole by itself, what comes after the last one. Gemma's opens the tool's result."""
    if not between or not between.endswith(opening):
        return ""
    own = between.removesuffix(opening).rstrip()
    return closing.removeprefix(own) if re.search(f"({TAG})$", own) and closing.startswith(own) else ""
