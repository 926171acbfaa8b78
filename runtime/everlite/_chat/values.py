"""The grammar of a call's arguments, in the model's own spelling of values."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from everlite._chat import schemas
from everlite._chat.schemas import Schema
from everlite._chat.syntax import JSON_QUOTE, PYTHON_QUOTE, CallSyntax
from everlite.text.constraint import LAYOUT

ANYTHING = "/(?s:.*)/"
_KEY = r"/[a-zA-Z_$][a-zA-Z0-9_$.\-]{0,63}/"
_COMMA = "/, ?/"
_PYTHON_STRING = r"""/'([^'\\]|\\['"\\nrt])*'/"""
_CONSTANTS = {"boolean": "/true|false|True|False/", "null": "/null|None/"}
_MOST_UNORDERED = 64  # keys; llguidance tracks that many bits


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """A grammar in the making. Each method returns the name of what it defines, and equal bodies share one."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def _named(self, stem: str, attributes: str, body: str) -> str:
        if (stem, body) not in self._names:
            self._names[stem, body] = name = f"{stem}_{len(self._names)}"
            self._lines.append(f"{name}{attributes}: {body}")
        return self._names[stem, body]

    def rule(self, options: Sequence[str]) -> str:
        return self._named("rule", "", " | ".join(options))

    def lexeme(self, body: str) -> str:
        return self._named("LEXEME", "", body)

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it can."""
        return self._named("lazy", "[lazy]", body)

    def json(self, schema: Schema) -> str:
        return self._named("json", "", f"%json {json.dumps(schema | {'x-guidance': LAYOUT})}")

    def reserve(self) -> str:
        """A name for `define`, for a rule that refers to itself."""
        key = "reserved", str(len(self._names))
        self._names[key] = "_".join(key)
        return self._names[key]

    def define(self, name: str, options: Sequence[str]) -> None:
        self._lines.append(f"{name}: {' | '.join(options)}")

    def any_order(self, required: Sequence[str], optional: Sequence[str], separator: str) -> str:
        """At least one of the items, and all that are required, each at most once. The parameter has a bit for each."""
        items = [*required, *optional]
        if len(items) > _MOST_UNORDERED:
            rest = [f"{separator} {item}" for item in required[1:]]
            rest += [f"({separator} {item})?" for item in optional[not required :]]
            return self.rule([" ".join([items[0], *rest])])
        item = self.reserve()
        more = self.reserve()
        options = [f"{text} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, text in enumerate(items)]
        self.define(f"{item}::_ ", options)
        done = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        self.define(f"{more}::_ ", [done, f"{separator} {item}::_ %if bit_count_lt(_, {len(items)})"])
        return f"{item}::0x0"

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"


def _is_string(branch: Schema) -> bool:
    return branch.get("type") == "string"


class Values:
    """For one tool. `lost` gains the keywords that this spelling cannot enforce."""

    def __init__(self, rules: Rules, syntax: CallSyntax, root: Schema, lost: list[str]) -> None:
        self.lost = lost
        self._rules = rules
        self._syntax = syntax
        self._root = root
        self._quoted_rules: dict[str, str] = {}  # by the text of a schema

    def arguments(self) -> tuple[str | None, bool]:
        """A rule for one pair or more, if there can be any; and whether there may be none."""
        schema = schemas.arguments_of(self._root, self.lost)
        if "properties" in schema:  # OpenAI's models keep to the listed parameters, so callers rarely forbid others
            schema = {"additionalProperties": False} | schema
        return self._members(schema, self._pair, literal(self._syntax.next))

    def _members(
        self, schema: Schema, pair: Callable[[str | None, Any], str], separator: str
    ) -> tuple[str | None, bool]:
        """`pair` takes a key, or None for any, and its schema."""
        self.lost += [key for key in ("minProperties", "maxProperties", "patternProperties") if key in schema]
        required = dict.fromkeys(schema.get("required", []), True)
        listed = {key: value for key, value in (required | schema.get("properties", {})).items() if value is not False}
        others = schema.get("additionalProperties", True)
        needed = [pair(key, value) for key, value in listed.items() if key in required]
        optional = [pair(key, value) for key, value in listed.items() if key not in required]
        if others is not False and not listed:
            other = pair(None, others)
            return self._rules.rule([f"{other} ({separator} {other})*"]), True
        if not listed:
            return None, True
        return self._rules.any_order(needed, optional, separator), not needed

    def _key(self, key: str | None, opening: str) -> str:
        if key is None:
            return self._rules.lexeme(f"{_KEY} {literal(opening)}")
        return literal(self._syntax.key(key) + opening)

    def _json(self, schema: Any) -> str:
        return self._rules.json(schemas.standing_alone(schema if isinstance(schema, dict) else {}, self._root))

    def _pair(self, key: str | None, schema: Any) -> str:
        syntax = self._syntax
        if syntax.quote == JSON_QUOTE:
            return f"{self._key(key, syntax.value_open)} {self._json(schema)}"
        if syntax.quote:
            return f"{self._key(key, syntax.value_open)} {self._quoted(schema)}"
        branches = list(schemas.branches(schema, self._root, self.lost))
        options = []
        if any(map(_is_string, branches)):  # a raw string can spell any other value too
            string = next(filter(_is_string, branches)) if len(branches) == 1 else {}
            self.lost += [word for each in branches for word in ("pattern", "format") if word in each]
            options.append(f"{self._key(key, syntax.string_open)} {self._raw_string(string, '', syntax.value_end)}")
            if syntax.string_open == syntax.value_open:
                return options[0]
        for branch in branches:
            if not _is_string(branch):
                options += self._raw_options(key, branch)
        return self._rules.rule(options)

    def _raw_options(self, key: str | None, branch: Schema) -> list[str]:
        syntax = self._syntax
        end = literal(syntax.value_end)
        if "enum" not in branch:
            value = _CONSTANTS.get(branch["type"]) or self._json(branch)
            return [f"{self._key(key, syntax.value_open)} {value} {end}"]
        options = []
        for value in branch["enum"]:
            opening = syntax.string_open if isinstance(value, str) else syntax.value_open
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            options.append(f"{self._key(key, opening)} {literal(text + syntax.value_end)}")
        return options

    def _raw_string(self, branch: Schema, start: str, end: str) -> str:
        least = branch.get("minLength", 0)
        most = branch.get("maxLength", "")
        if not least and most == "":
            return f"{literal(start)} {self._rules.lazy(f'{ANYTHING} {literal(end)}')}"
        text = f"/(?s:.{{{least},{most}}})/ & ~({ANYTHING} {literal(end)} {ANYTHING})"
        return f"{literal(start)} {self._rules.lazy(f'({text}) {literal(end)}')}"

    def _quoted(self, schema: Any) -> str:
        """A value as Python writes it, or as JSON would be with bare keys and the syntax's own quote."""
        key = json.dumps(schema)
        if key not in self._quoted_rules:
            self._quoted_rules[key] = self._rules.reserve()
            branches = schemas.branches(schema, self._root, self.lost)
            self._rules.define(self._quoted_rules[key], [self._quoted_branch(branch) for branch in branches])
        return self._quoted_rules[key]

    def _quoted_branch(self, branch: Schema) -> str:
        quote = self._syntax.quote
        if "enum" in branch:
            return self._rules.rule([text for value in branch["enum"] for text in self._spellings(value)])
        kind = branch["type"]
        if kind == "string" and quote == PYTHON_QUOTE:
            is_plain = branch.keys().isdisjoint(["pattern", "format", "minLength", "maxLength"])
            return self._rules.rule([self._json(branch), *[_PYTHON_STRING] * is_plain])
        if kind == "string":
            self.lost += [key for key in ("pattern", "format") if key in branch]
            return self._raw_string(branch, quote, quote)
        if kind == "array":
            return self._array(branch)
        if kind == "object" and quote != PYTHON_QUOTE:
            members, may_be_empty = self._members(branch, self._member, _COMMA)
            return f'"{{" {members or ""}{"?" * bool(members and may_be_empty)} "}}"'
        return _CONSTANTS.get(kind) or self._json(branch)

    def _member(self, key: str | None, schema: Any) -> str:
        return f"{self._key(key, ':')} {self._quoted(schema)}"

    def _array(self, branch: Schema) -> str:
        items = branch.get("items", True)
        if "prefixItems" in branch or isinstance(items, list):
            self.lost.append("prefixItems")
            items = True
        least = branch.get("minItems", 0)
        most = branch.get("maxItems")
        if most == 0 or items is False:
            return '"[" "]"'
        item = self._quoted(items)
        more = f"({_COMMA} {item}){{{max(0, least - 1)},{'' if most is None else most - 1}}}" if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _spellings(self, value: object) -> list[str]:
        quote = self._syntax.quote
        as_json = literal(json.dumps(value, ensure_ascii=False))
        if quote == PYTHON_QUOTE:
            return [literal(repr(value)), as_json]
        if isinstance(value, str):
            return [f"{literal(quote)} {literal(value + quote)}"]
        return [as_json]
