"""How a model calls tools. The format is learnt from its chat template, by rendering a call and looking at it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import everlite
from everlite_cli.server.bodies import Function, Json
from everlite_cli.server.errors import ApiError
from everlite_cli.server.markup import END_THINK

_MAX_SCHEMA_DEPTH = 64
_CALL = re.compile(r'\{\s*"name":\s*"probe_tool",\s*"(\w+)":\s*\{\s*"probe_key"')


@dataclass(frozen=True)
class ToolFormat:
    opening: str  # what an answer that calls a tool starts with, special tokens included, up to the call's JSON
    marker: str  # the visible tag in that, such as <tool_call>; empty if the JSON stands bare
    after_marker: str
    arguments_key: str

    @property
    def call_start(self) -> str:
        """What goes between free text and a call's JSON."""
        if self.marker:
            return self.marker + self.after_marker
        return self.opening

    def schema(self, functions: Sequence[Function]) -> Json:
        """Of one call to any of the functions."""
        calls = []
        definitions = {}
        for index, function in enumerate(functions):
            place = f"#/$defs/tool{index}"
            parameters = {"type": "object", **_moved(function.parameters or {"additionalProperties": False}, place)}
            # OpenAI's models keep to the listed parameters, so callers rarely think to forbid others.
            definitions[f"tool{index}"] = {"additionalProperties": "properties" not in parameters, **parameters}
            properties = {"name": {"const": function.name}, self.arguments_key: {"$ref": place}}
            calls.append(
                {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
            )
        return {"anyOf": calls, "$defs": definitions}

    def split_call(self, text: str) -> tuple[str, str] | None:
        """A call so far, as its name and the text after it; None until the arguments begin."""
        match = re.match(rf'\{{"name": "([^"]+)", "{self.arguments_key}": (.*)', text, re.DOTALL)
        if not match:
            return None
        return match[1], match[2]


def _moved(schema: Any, place: str, depth: int = 0) -> Any:
    """A schema whose references to its own root hold when it stands at `place`."""
    if depth > _MAX_SCHEMA_DEPTH:
        raise ApiError(400, "a tool's parameters are nested too deeply", "tools")
    if isinstance(schema, list):
        return [_moved(item, place, depth + 1) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {}
    for key, value in schema.items():
        if not depth and key in ("$id", "$schema"):
            continue
        if key == "$ref" and str(value).startswith("#"):
            moved[key] = place + value[1:]
        else:
            moved[key] = _moved(value, place, depth + 1)
    return moved


def tool_format(tokenizer: everlite.Tokenizer) -> ToolFormat | None:
    """None if the template takes no tools, or writes calls as something other than JSON."""
    function = {
        "name": "probe_tool",
        "description": "probe_purpose",
        "parameters": {"type": "object", "properties": {}},
    }
    call = {"id": "probe0001", "type": "function", "function": {"name": "probe_tool", "arguments": {"probe_key": 1}}}
    asked: list[Json] = [{"role": "user", "content": "Go."}]
    variables: Json = {"tools": [{"type": "function", "function": function}]}
    try:
        before = tokenizer.encode_chat(asked, variables)
        answered = [*asked, {"role": "assistant", "content": "", "tool_calls": [call]}]
        after = tokenizer.encode_chat(answered, variables | {"add_generation_prompt": False})
    except everlite.Error:
        return None
    prompt = tokenizer.decode(before, skip_special_tokens=False)
    whole = tokenizer.decode(after, skip_special_tokens=False)
    answer = whole.removeprefix(os.path.commonprefix([prompt, whole]))  # noqa: RUF071 (they are not paths)
    match = _CALL.search(answer)
    if "probe_purpose" not in prompt or not match:
        return None
    opening = answer[: match.start()]
    visible = tokenizer.decode(tokenizer.encode(opening, add_special_tokens=False)).rpartition(END_THINK)[2]
    if not visible.strip("[ \n") or visible.isspace():
        return ToolFormat(opening, "", "", match[1])
    marker = visible.strip()
    return ToolFormat(opening, marker, opening.rpartition(marker)[2], match[1])
