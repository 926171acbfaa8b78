"""What a chat template does with tools, calls, results and thoughts, and what we supply where it does nothing."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from everlite._chat import syntax
from everlite._chat.syntax import TAG, Call, CallSyntax
from everlite.common.errors import Error
from everlite.text.template import ADDED_FOR_TOOLS, Message
from everlite.text.tokenizer import Markup, Tokenizer

Json = dict[str, Any]

_CALL_ID = "probe0001"  # Mistral's templates insist on nine letters or digits
_QUESTION = {"role": "user", "content": "probe_question"}
_RESULT = {"role": "tool", "name": syntax.NAME, "tool_call_id": _CALL_ID, "content": "probe_result"}
_PURPOSE = "probe_purpose"
_PARAMETERS = {"type": "object", "properties": {"key_a": {"type": "string", "description": "a"}}, "required": ["key_a"]}
_TOOLS = [{"type": "function", "function": {"name": syntax.NAME, "description": _PURPOSE, "parameters": _PARAMETERS}}]
_THOUGHT = "probe_thought"
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_THINK_TAG = re.compile(r"</[^<>\s]*think[^<>\s]*>|\[/THINK\]", re.IGNORECASE)
_GENERIC_TAGS = "<tool_call>\n", "\n</tool_call>"


@dataclass(frozen=True)
class Thoughts:
    start: str
    end: str
    field: str = _THOUGHT_FIELDS[0]  # of a message, from which the template takes an earlier one


def _template_call(name: str, arguments: object, call_id: object = _CALL_ID) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments(given: object) -> Mapping[str, Any]:
    """A call that the limit cut short is kept, so that the model can see what went wrong."""
    value = given or {}
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, Mapping) else {"unreadable_arguments": given}


def _calls_of(message: Message) -> list[tuple[object, Call]]:
    """Each with its id."""
    try:
        functions = [(call.get("id"), call.get("function", call)) for call in message.get("tool_calls") or []]
        return [(id_, (str(function["name"]), _arguments(function.get("arguments")))) for id_, function in functions]
    except (AttributeError, KeyError, TypeError):
        raise Error('a tool call must look like {"function": {"name": "...", "arguments": {...}}}') from None


class Dialect:
    """Everything is learnt at first use, from probes."""

    def __init__(self, tokenizer: Tokenizer, stop_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stops = [text for token in stop_tokens if (text := tokenizer.decode_ids([token], False))]

    def _render(self, messages: Sequence[Message], **variables: object) -> str:
        """Empty if the template refuses."""
        try:
            return self._tokenizer.template.render(messages, variables)
        except Error:
            return ""

    def _answer(self, fields: Json, **variables: object) -> str:
        """What the template writes for an assistant's message, up to a stop token."""
        variables = {"tools": _TOOLS, "add_generation_prompt": False, **variables}
        plain = self._render([_QUESTION, {"role": "assistant", "content": "~"}], **variables)
        text = self._render([_QUESTION, {"role": "assistant", "content": "", **fields}], **variables)
        if not plain or not text:
            return ""
        shared = syntax.common_start(plain, text)
        unfinished_tag = re.search(r"[<\[][^<>\[\]\s]*$", shared)
        answer = text[unfinished_tag.start() if unfinished_tag else len(shared) :]
        return answer[: min((answer.index(stop) for stop in self._stops if stop in answer), default=len(answer))]

    @functools.cached_property
    def _learnt(self) -> tuple[CallSyntax | None, bool]:
        """The template's own syntax, and whether it takes a call's arguments as JSON text."""

        def render(calls: Sequence[Call], as_text: bool) -> str | None:
            made = [_template_call(name, json.dumps(values) if as_text else values) for name, values in calls]
            answer = self._answer({"tool_calls": made}).rpartition(self.thoughts.end)[2]
            return answer.rstrip() or None

        for as_text in (False, True):
            found = syntax.learn(functools.partial(render, as_text=as_text))
            if found:
                return found, as_text
        return None, False

    @functools.cached_property
    def syntax(self) -> CallSyntax:
        """If the template writes no calls, the tokenizer's added tokens may still tell how the model does."""
        learnt, _ = self._learnt
        if learnt:
            return learnt
        added = [token.content for token in self._tokenizer.added_tokens.values()]
        for start in added:
            if "tool_call_start" in start and start.replace("start", "end") in added:
                return syntax.python_list(start, start.replace("start", "end"))
        return syntax.tagged_json(*_GENERIC_TAGS)

    @functools.cached_property
    def thoughts(self) -> Thoughts:
        with_call = {"tool_calls": [_template_call(syntax.NAME, {})]}
        for field in _THOUGHT_FIELDS:
            for more in ({"content": "~"}, with_call):  # Gemma 4 keeps only a thought that leads to a call
                message = {"role": "assistant", "content": "", field: _THOUGHT, **more}
                text = self._render([_QUESTION, message], tools=_TOOLS, add_generation_prompt=False)
                match = re.search(rf"((?:{TAG})[a-z]*)\s*{_THOUGHT}\s*({TAG})", text)
                if match and match[2] not in self._stops:
                    return Thoughts(match[1], match[2], field)
        end = _THINK_TAG.search(self._tokenizer.template.source or "")
        if end:
            return Thoughts(end[0].replace("/", "", 1), end[0])
        return Thoughts("<think>", "</think>")

    @functools.cached_property
    def _listing(self) -> Literal["variable", "field", "text"]:
        """How the tools reach the prompt: by the variable `tools`, in that field of the system message, or as text."""
        if _PURPOSE in self._render([_QUESTION], tools=_TOOLS):
            return "variable"
        if _PURPOSE in self._render([{"role": "system", "content": "", "tools": json.dumps(_TOOLS)}, _QUESTION]):
            return "field"
        return "text"

    def _after_result(self, content: str) -> str:
        _, as_text = self._learnt
        call = _template_call(syntax.NAME, "{}" if as_text else {})
        called = {"role": "assistant", "content": content, "tool_calls": [call]}
        return self._render([_QUESTION, called, _RESULT], tools=_TOOLS)

    @functools.cached_property
    def _takes_results(self) -> bool:
        """A template that knows no tools may print any role, but its model has never seen that one."""
        return self._listing != "text" and _RESULT["content"] in self._after_result("")

    @functools.cached_property
    def _takes_text_beside_calls(self) -> bool:
        """Gemma 4's template puts such text after the results, and ends the turn there."""
        return "probe_text" not in self._after_result("probe_text").partition(_RESULT["content"])[2]

    @functools.cached_property
    def _takes_system(self) -> bool:
        return _PURPOSE in self._render([{"role": "system", "content": _PURPOSE}, _QUESTION])

    def prepared(
        self, messages: Sequence[Message], tools: Sequence[Json], variables: Mapping[str, Any]
    ) -> tuple[list[Message], Mapping[str, Any]]:
        """The messages and variables that make this template show the tools, and earlier calls and results."""
        names: dict[object, str] = {}  # of the tool, by a call's id
        converted: list[Message] = []
        for message in messages:
            if message["role"] == "assistant":
                converted.append(self._assistant(message, names))
            elif message["role"] != "tool":
                converted.append(message)
            elif self._takes_results:
                converted.append({"name": names.get(str(message.get("tool_call_id")), "tool"), **message})
            else:
                _add_as_user(converted, f"<tool_response>\n{message['content']}\n</tool_response>")
        if not tools:
            return converted, variables
        if self._listing == "variable":
            variables = {**variables, "tools": list(tools)}
        return self._with_instructions(converted, tools), variables

    def _assistant(self, message: Message, names: dict[object, str]) -> Message:
        thought = message.get("reasoning_content")
        if thought:
            message = {self.thoughts.field: thought, **message}
        calls = _calls_of(message)
        if not calls:
            return message
        names |= {str(call_id): name for call_id, (name, _) in calls}
        learnt, as_text = self._learnt
        if not learnt:
            quote = self._tokenizer.quoted
            text = quote(message["content"]) + self.syntax.write(quote([call for _, call in calls]))
            return {key: message[key] for key in message if key != "tool_calls"} | {"content": Markup(text)}
        made = [_template_call(name, json.dumps(values) if as_text else values, id_) for id_, (name, values) in calls]
        return {**message, "content": message["content"] * self._takes_text_beside_calls, "tool_calls": made}

    def _instructions(self, tools: Sequence[Json]) -> str:
        parts = []
        if self._listing == "text":
            lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
            parts.append("\n".join(["You can call these tools:", *lines]))
        is_generic = self.syntax.opening.startswith(_GENERIC_TAGS[0]) and not self._learnt[0]
        if parts or (is_generic and not self._explains_calls):
            example = self.syntax.write([("tool_name", {"parameter": "value"})])
            parts.append(f"To call a tool, answer in this form:\n{example}")
        return "\n\n".join(parts)

    @functools.cached_property
    def _explains_calls(self) -> bool:
        return self.syntax.marker in self._render([_QUESTION], tools=_TOOLS)

    def _with_instructions(self, messages: list[Message], tools: Sequence[Json]) -> list[Message]:
        instructions = self._instructions(tools)
        if not instructions and self._listing == "variable":
            return messages
        first, *others = messages
        if first["role"] != "system" and not self._takes_system:
            return [{**first, "content": f"{instructions}\n\n{first['content']}"}, *others]
        if first["role"] != "system":
            first = {"role": "system", "content": "", ADDED_FOR_TOOLS: True}
            others = messages
        system = {**first, "content": f"{first['content']}\n\n{instructions}".strip()}
        if self._listing == "field":
            system["tools"] = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        return [system, *others]


def _add_as_user(messages: list[Message], text: str) -> None:
    """Many templates demand that the user and the assistant take turns."""
    if messages and messages[-1]["role"] == "user":
        text = f"{messages.pop()['content']}\n{text}"
    messages.append({"role": "user", "content": text})
