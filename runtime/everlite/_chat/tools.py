"""The tools of one request, checked."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from everlite.common import checks
from everlite.common.errors import Error, first_line
from everlite.text.constraint import MAX_SCHEMA_DEPTH

MAX_TOOLS = 128
_NAME = re.compile(r"[a-zA-Z0-9_.:-]{1,128}")
_FORM = '{"type": "function", "function": {"name": "...", "description": "...", "parameters": {...}}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: str  # a JSON schema
    strict: bool


@dataclass(frozen=True)
class Offer:
    shown: list[dict[str, Any]]  # to the template
    allowed: tuple[Tool, ...]  # that may be called
    required: bool  # whether the answer must be calls
    parallel: bool  # whether it may be several


def _function(tool: object) -> dict[str, Any]:
    """Templates expect a description and properties, even empty ones."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise Error(f"a tool must look like {_FORM}, not {tool!r:.60}")
    name = function["name"]
    if not _NAME.fullmatch(name):
        raise Error(f"a tool's name must be 1 to 128 letters, digits or any of _.:-, not {name!r:.60}")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(parameters, Mapping):
        raise Error(f"the parameters of the tool {name} must be a JSON schema")
    checks.nesting(f"the schema of the tool {name}", parameters, MAX_SCHEMA_DEPTH)
    return {"name": name, "description": function.get("description") or "", "parameters": parameters}


def _tool(given: Mapping[str, Any], function: Mapping[str, Any]) -> Tool:
    try:
        parameters = json.dumps(function["parameters"], allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Error(f"the schema of the tool {function['name']} is malformed: {first_line(error)}") from None
    return Tool(function["name"], parameters, bool(given.get("function", given).get("strict")))


def checked_offer(tools: object, choice: object, allowed: object, parallel: bool) -> Offer:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise Error(f"tools must be a list of at most {MAX_TOOLS}")
    if choice not in ("auto", "required", "none"):
        raise Error(f'tool_choice must be "auto", "required" or "none", not {choice!r:.40}; allowed_tools names a tool')
    functions = [_function(tool) for tool in tools]
    by_name = {function["name"]: _tool(tool, function) for tool, function in zip(tools, functions, strict=True)}
    names = list(by_name) if allowed is None else allowed
    if isinstance(names, str) or not isinstance(names, Sequence):
        raise Error("allowed_tools must be a list of names")
    if any(not isinstance(name, str) or name not in by_name for name in names) or (choice == "required" and not names):
        raise Error("tool_choice asks for a tool that is not in tools")
    if choice == "none":
        return Offer([], (), False, False)
    shown = [{"type": "function", "function": function} for function in functions]
    return Offer(shown, tuple(by_name[name] for name in dict.fromkeys(names)), choice == "required", parallel)
