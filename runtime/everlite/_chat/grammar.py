"""The grammar of a whole answer, in llguidance's Lark: a thought, and then text, a JSON value or tool calls."""

import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from everlite._chat import schemas
from everlite._chat.dialect import Thoughts
from everlite._chat.syntax import CallSyntax, Ending
from everlite._chat.tools import Tool
from everlite._chat.values import ANYTHING, Rules, Values, literal
from everlite.common.errors import Error

log = logging.getLogger("everlite")

Thinking = Literal["open", "allowed", "none"]  # "open": the prompt has begun a thought
_LITTLE_SPACE = r"/\s{0,2}/"  # given any amount, a small model pads for ever


@dataclass(frozen=True)
class Form:
    """What an answer may be."""

    thoughts: Thoughts
    thinking: Thinking
    schema: str | None = None  # JSON text
    syntax: CallSyntax | None = None  # if there are tools
    tools: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = False


@functools.lru_cache(1024)
def log_once(what: str, keywords: str) -> None:
    log.warning("%s has %s, which cannot be enforced; the rest of its schema is", what, keywords)


@functools.lru_cache(1024)
def relaxed_parameters(tool: Tool) -> tuple[schemas.Schema, list[str]]:
    return schemas.relaxed(json.loads(tool.parameters), forgiving=True)


def _call(rules: Rules, syntax: CallSyntax, tool: Tool, parallel: bool) -> str:
    def ending(own: Ending) -> str:
        """Each is one lexeme, since the lexer never goes back."""
        options = [rules.lexeme(f"{literal(own.closing)} {_LITTLE_SPACE}")]
        if syntax.trailer:
            options.append(literal(own.closing + syntax.trailer))
        if parallel and own.between:
            options.append(f"{literal(own.between)} call")
        return rules.rule(options)

    root, lost = relaxed_parameters(tool)
    values = Values(rules, syntax, root, list(lost))
    pairs, may_be_empty = values.arguments()
    keywords = ", ".join(dict.fromkeys(values.lost))
    if keywords and tool.strict:
        raise Error(f"the tool {tool.name} is strict, and its {keywords} cannot be enforced; take out either")
    if keywords:
        log_once(f"the tool {tool.name}", keywords)
    options = [f"{literal(syntax.first)} {pairs} {ending(syntax.ending)}"] if pairs else []
    if may_be_empty:
        options.append(ending(syntax.bare_ending))
    return f"{literal(tool.name)} {rules.rule(options)}"


def _opening(syntax: CallSyntax) -> str:
    """A bare call's brace is a lexeme of its own, as it is in an answer that has a schema."""
    parts = [syntax.opening[:1], syntax.opening[1:]] if syntax.is_bare else [syntax.opening]
    return " ".join(map(literal, parts))


def _free_text(rules: Rules, syntax: CallSyntax, no_thought: str) -> Sequence[str]:
    """Any text, until the marker of a call."""
    before = r"/\s*/" if syntax.is_bare else ANYTHING
    head = rules.lazy(f"({before} {literal(syntax.marker)}){no_thought}")
    text = rules.lexeme(f"{ANYTHING}{no_thought}")
    return [text, f"{head} {literal(syntax.opening.removeprefix(syntax.marker))} call"]


@functools.lru_cache(16)
def grammar(form: Form) -> str:
    rules = Rules()
    syntax = form.syntax
    start = literal(form.thoughts.start)
    thought = rules.lazy(f"{ANYTHING} {literal(form.thoughts.end)}")
    if syntax:
        rules.define("call", [_call(rules, syntax, tool, form.parallel) for tool in form.tools])
    if syntax and not form.required and not form.schema:
        body = rules.rule(_free_text(rules, syntax, ""))
        first_body = rules.rule(_free_text(rules, syntax, rf" & ~(/\s*/ {start} {ANYTHING})"))
        whole_thought = rules.lazy(rf"/\s*/ {start} {ANYTHING} {literal(form.thoughts.end)}")
    else:
        options = [f"{_opening(syntax)} call"] if syntax else []
        if form.schema and not form.required:
            options.append(rules.json(json.loads(form.schema)))
        first_body = rules.rule(options)
        body = rules.rule([first_body, rules.lexeme(r"/\s{1,2}/") + f" {first_body}"])
        whole_thought = rules.lazy(f"{start} {ANYTHING} {literal(form.thoughts.end)}")
    choices = {"open": [f"{thought} {body}"], "allowed": [f"{whole_thought} {body}", first_body], "none": [first_body]}
    rules.define("start", choices[form.thinking])
    return rules.text()
