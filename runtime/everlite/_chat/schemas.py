"""Reads JSON schemas, and weakens those that llguidance cannot enforce."""

import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from everlite.common.errors import extra

Schema = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")  # keywords whose values hold schemas
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")
_NAMING = ("$id", "$schema")  # they would move the base of references, and constrain nothing
_MOST_REFERENCES = 16  # in a row


def _mapped(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """With each of the schemas directly inside it changed."""
    result: Schema = {}
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            result[key] = {name: change(inner) for name, inner in value.items()}
        elif key in _LISTS + _SINGLES and isinstance(value, list):
            result[key] = [change(inner) for inner in value]
        elif key in _SINGLES:
            result[key] = change(value)
        elif key not in _NAMING:
            result[key] = value
    return result


def _with_references(schema: Any, change: Callable[[str], Schema]) -> Any:
    if not isinstance(schema, dict):
        return schema
    result = _mapped(schema, lambda inner: _with_references(inner, change))
    if "$ref" in result:
        result |= change(str(result.pop("$ref")))
    return result


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with all that it refers to."""
    if '"$ref"' not in json.dumps(schema):
        return schema

    def move(reference: str) -> Schema:
        return {"$ref": f"#/$defs/root{reference[1:]}"}

    return {**_with_references(schema, move), "$defs": {"root": _with_references(root, move)}}


def _target(reference: object, root: Schema) -> Any:
    """None if it is not a place in the same schema."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            found = found[int(name) if isinstance(found, list) else name]
        except (KeyError, IndexError, TypeError, ValueError):
            return None
    return found


def _compiles(schema: Any) -> bool:
    return not extra("llguidance", "serve").LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}")


def _compiles_alone(schema: Schema) -> bool:
    return _compiles(_with_references(schema, lambda _: {}))


def relaxed(root: Schema, forgiving: bool) -> tuple[Schema, list[str]]:
    """A schema that llguidance takes, and the keywords that it lost.

    If it is not `forgiving`, it keeps the faults of one that is invalid, or that nothing can satisfy.
    """
    lost: list[str] = []

    def relax(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        result = _mapped(schema, relax)
        reference = result.get("$ref", "#")
        if _target(reference, root) is None and (forgiving or not str(reference).startswith("#")):
            lost.append("$ref")
            del result["$ref"]
        if _compiles_alone(result):
            return result
        if "oneOf" in result:
            lost.append("oneOf")
            result.setdefault("anyOf", result.pop("oneOf"))
        holders = () if forgiving else ("type", *_MAPS, *_LISTS, *_SINGLES)  # their faults lie further in
        for key in [key for key in result if key not in holders and not _compiles_alone({key: result[key]})]:
            lost.append(key)
            del result[key]
        while forgiving and not _compiles_alone(result):  # keywords that fail only together
            lost.append(result.popitem()[0])
        return result

    root = _with_references(root, lambda reference: {"$ref": reference})
    if _compiles(root):
        return root, []
    result = relax(root)
    if forgiving and not _compiles(result):
        return {}, [*lost, "$ref"]
    return result, lost


def branches(schema: Any, root: Schema, lost: list[str], depth: int = 0) -> Iterator[Schema]:
    """The alternatives that a relaxed schema allows. Each has an `enum`, or else one `type`."""
    if schema is False:
        return
    if not isinstance(schema, dict) or depth > _MOST_REFERENCES:
        schema = {}
    for key in ("$ref", "anyOf", "oneOf", "allOf"):
        if key in schema:
            rest = {name: value for name, value in schema.items() if name != key}
            parts = [_target(schema[key], root)] if key == "$ref" else schema[key]
            if key == "allOf" and len(parts) != 1:
                lost.append(key)
                parts = [_merged(parts, root)]
            for part in parts:
                yield from branches(_merged([rest, part], root) if part is not False else part, root, lost, depth + 1)
            return
    if "const" in schema or "enum" in schema:
        yield {"enum": schema.get("enum") or [schema.get("const")]}
        return
    kinds = schema.get("type") or (["object"] if "properties" in schema else TYPES)
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        yield schema | {"type": kind}


def _merged(schemas: list[Any], root: Schema) -> Schema:
    """Roughly what all of them allow: properties add up, and otherwise the last wins."""
    result: Schema = {}
    for schema in schemas:
        if isinstance(schema, dict) and len(schemas) > 1 and "$ref" in result and "$ref" in schema:
            schema = _target(schema["$ref"], root)
        if isinstance(schema, dict):
            properties = result.get("properties", {}) | schema.get("properties", {})
            required = [*result.get("required", []), *schema.get("required", [])]
            result |= schema
            result |= {key: value for key, value in (("properties", properties), ("required", required)) if value}
    return result


def arguments_of(root: Schema, lost: list[str]) -> Schema:
    """The object that a tool's parameters describe. Of several, one that has the properties of all."""
    objects = [branch for branch in branches(root, root, lost) if branch.get("type") == "object"]
    if len(objects) < 2:
        return next(iter(objects), {})
    lost.append("anyOf")
    names = {name: None for branch in objects for name in branch.get("properties", {})}
    owners = {
        name: [each["properties"][name] for each in objects if name in each.get("properties", {})] for name in names
    }
    required = [name for name in names if all(name in branch.get("required", []) for branch in objects)]
    return {"properties": {name: {"anyOf": parts} for name, parts in owners.items()}, "required": required}
