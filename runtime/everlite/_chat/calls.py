"""Translates tool calls, as far as they are written, into names and JSON. The grammar has made them well formed."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from everlite._chat import schemas
from everlite._chat.grammar import relaxed_parameters
from everlite._chat.syntax import JSON_QUOTE, CallSyntax, Ending
from everlite._chat.tools import Tool

_ATOM = re.compile(r"-?[0-9][0-9.eE+-]*+(?=.)|true|false|null|True|False|None", re.DOTALL)
_PYTHON_STRING = re.compile(r"'(?:[^'\\]|\\.)*'", re.DOTALL)
_BARE_KEY = re.compile(r"([^:]*): ?")
_GAP = re.compile(r"[, ]*")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_CONTROLS = {code: f"\\x{code:02x}" for code in range(32)}  # a template leaves them raw, and Python would not
_JSON = json.JSONDecoder()


class _UnfinishedError(Exception):
    """The text ends before the part that is being read does."""


@dataclass
class Written:
    name: str
    arguments: str = "{"  # JSON so far. More text only ever adds to it


def undecided(text: str, tag: str) -> int:
    """Where the ending of `text` that may yet become `tag` starts."""
    return len(text) - max(length for length in range(len(tag)) if text.endswith(tag[:length]))


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class _Translation:
    def __init__(self, syntax: CallSyntax, tools: Mapping[str, Tool], text: str) -> None:
        self.calls: list[Written] = []
        self._syntax = syntax
        self._tools = tools
        self._text = text
        self._at = 0

    def run(self) -> None:
        syntax = self._syntax
        self._expect(syntax.opening)
        while True:
            call = self._name()
            ending = syntax.bare_ending
            lead = syntax.first
            while not self._is_at(ending) and self._take(lead):  # in `f()`, the lead also begins the ending
                self._pair(call)
                ending = syntax.ending
                lead = syntax.next
            if not self._end(call, ending):
                return

    def _take(self, text: str | None) -> bool:
        found = text is not None and self._text.startswith(text, self._at)
        if text and found:
            self._at += len(text)
        return found

    def _is_at(self, ending: Ending) -> bool:
        return self._text.startswith((ending.closing, ending.between or ending.closing), self._at)

    def _expect(self, text: str) -> None:
        if not self._take(text):
            raise _UnfinishedError

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self._text, self._at)
        if not match:
            raise _UnfinishedError
        self._at = match.end()
        return match

    def _name(self) -> Written:
        syntax = self._syntax
        follows = syntax.first, syntax.bare_ending.closing, syntax.bare_ending.between or syntax.first
        for name in self._tools:
            if self._text.startswith(name, self._at) and self._text.startswith(follows, self._at + len(name)):
                self._at += len(name)
                self.calls.append(Written(name))
                return self.calls[-1]
        raise _UnfinishedError

    def _end(self, call: Written, ending: Ending) -> bool:
        """Returns whether another call follows."""
        goes_on = self._take(ending.between)
        if not goes_on:
            self._expect(ending.closing)
        call.arguments += "}"
        return goes_on

    def _pair(self, call: Written) -> None:
        syntax = self._syntax
        opens = "|".join(map(re.escape, (syntax.string_open, syntax.value_open)))
        key, opening = self._match(re.compile(f"(.*?)({opens})", re.DOTALL)).groups()
        spelled = f'"{key}"' if syntax.quote == JSON_QUOTE else _dumps(key)
        call.arguments += f"{', ' * (len(call.arguments) > 1)}{spelled}: "
        if syntax.quote == JSON_QUOTE:
            self._copy_json(call)
        elif len(syntax.quote) > 1 and self._take(syntax.quote):
            self._stream_string(call, syntax.quote)
        elif syntax.quote:
            call.arguments += _dumps(self._value())
        else:
            self._raw_value(call, key, opening)

    def _copy_json(self, call: Written) -> None:
        start = self._at
        try:
            _, self._at = _JSON.raw_decode(self._text, start)
        except (ValueError, RecursionError):
            self._at = len(self._text)
        call.arguments += self._text[start : self._at]

    def _until(self, end: str) -> str:
        text, found, _ = self._text[self._at :].partition(end)
        if not found:
            raise _UnfinishedError
        self._at += len(text) + len(end)
        return text

    def _stream_string(self, call: Written, end: str) -> None:
        rest = self._text[self._at :]
        if end not in rest:
            call.arguments += _dumps(rest[: undecided(rest, end)])[:-1]
        call.arguments += _dumps(self._until(end))

    def _raw_value(self, call: Written, key: str, opening: str) -> None:
        """Only the schema tells the string 5 from the number."""
        syntax = self._syntax
        root, _ = relaxed_parameters(self._tools[call.name])
        arguments = schemas.arguments_of(root, [])
        schema = arguments.get("properties", {}).get(key, arguments.get("additionalProperties"))
        branches = list(schemas.branches(schema, root, []))
        listed = [value for branch in branches for value in branch.get("enum", [])]
        kinds = {branch["type"] for branch in branches if "type" in branch}
        is_marked = opening == syntax.string_open != syntax.value_open
        if is_marked or (kinds == {"string"} and not listed):
            self._stream_string(call, syntax.value_end)
            return
        text = self._until(syntax.value_end)
        value: object = text
        if text not in listed:
            with suppress(ValueError, RecursionError):
                value = _PYTHON_CONSTANTS[text] if text in _PYTHON_CONSTANTS else json.loads(text, parse_constant=str)
        if "string" in kinds and value not in listed and _kinds_of(value).isdisjoint(kinds):
            value = text
        call.arguments += _dumps(value)

    def _value(self) -> Any:
        quote = self._syntax.quote
        if len(quote) > 1 and self._take(quote):
            return self._until(quote)
        if self._take("["):
            items = []
            while not self._is_closed("]"):
                items.append(self._value())
            return items
        if self._take("{"):
            members = {}
            while not self._is_closed("}"):
                key = self._key()
                members[key] = self._value()
            return members
        return self._scalar()

    def _is_closed(self, bracket: str) -> bool:
        self._match(_GAP)
        return self._take(bracket)

    def _key(self) -> str:
        if not self._text.startswith(("'", '"'), self._at):
            return self._match(_BARE_KEY)[1]
        key = str(self._scalar())
        self._match(_BARE_KEY)
        return key

    def _scalar(self) -> Any:
        if self._text.startswith("'", self._at):
            return ast.literal_eval(self._match(_PYTHON_STRING)[0].translate(_CONTROLS))
        if self._text.startswith('"', self._at):
            try:
                value, self._at = _JSON.raw_decode(self._text, self._at)
            except ValueError:
                raise _UnfinishedError from None
            return value
        word = self._match(_ATOM)[0]
        try:
            return _PYTHON_CONSTANTS[word] if word in _PYTHON_CONSTANTS else json.loads(word)
        except ValueError:  # a number that is cut short, such as 1.
            raise _UnfinishedError from None


def _kinds_of(value: object) -> set[str]:
    """The types of a schema that it may have. A quoted string in a raw one's place is no string of JSON's."""
    kinds = {bool: "boolean", int: "integer number", float: "number", list: "array", dict: "object", type(None): "null"}
    return set(kinds.get(type(value), "").split())


def translate(syntax: CallSyntax, tools: Mapping[str, Tool], text: str) -> list[Written]:
    """`text` begins with the syntax's marker."""
    translation = _Translation(syntax, tools, text)
    with suppress(_UnfinishedError, RecursionError):
        translation.run()
    return translation.calls
