"""Anthropic's /v1/messages, as a translation of a chat."""

import json
import secrets
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import everlite
from everlite_cli.server.bodies import Fields, Json
from everlite_cli.server.choices import Choice
from everlite_cli.server.errors import ApiError
from everlite_cli.server.forgetting import Origins
from everlite_cli.server.openai_chat import ChatBody, Effort, Translated, add_message, template_call, text_of
from everlite_cli.server.replies import Block, Blocks, Change, Reply

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Part(Fields):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}  # noqa: RUF012 (pydantic copies it)
    tool_use_id: str = ""
    content: str | list[Json] | None = None
    is_error: bool | None = None

    def add_to(self, messages: list[Json], role: str) -> None:
        if self.type == "text":
            add_message(messages, role, self.text)
        elif self.type in ("thinking", "redacted_thinking"):
            add_message(messages, role, reasoning_content=self.thinking)
        elif self.type == "tool_use":
            add_message(messages, role, tool_calls=[template_call(self.id, self.name, self.input)])
        elif self.type == "tool_result":
            text = text_of(self.content, ["text"])
            add_message(messages, "tool", f"Error: {text}" if self.is_error else text, tool_call_id=self.tool_use_id)
        else:
            raise ApiError(400, f"content must be text, and a part of type {self.type!r:.40} is not", "content")


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Part]


class Tool(Fields):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    def for_chat(self) -> Json:
        if self.type not in (None, "custom"):
            raise ApiError.unsupported(f"a tool of type {self.type!r:.40}", "tools")
        function = self.model_dump(include={"name", "description", "strict"})
        return {"function": function | {"parameters": self.input_schema}}


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(Fields):
    type: str = "disabled"


class OutputConfig(Fields):
    format: Json | None = None
    effort: Effort | None = None


class MessagesBody(Translated):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = Translated.UNSUPPORTED | {"container": [], "mcp_servers": [[]]}

    messages: list[Turn]
    system: str | list[Json] | None = None
    stop_sequences: list[str] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None  # its older place

    def chat(self) -> tuple[ChatBody, Origins]:
        messages: list[Json] = []
        origins = []
        if self.system:
            add_message(messages, "system", text_of(self.system, ["text"]))
        for turn in self.messages:
            own = []
            for part in [Part(type="text", text=turn.content)] if isinstance(turn.content, str) else turn.content:
                part.add_to(messages, turn.role)
                own.append(len(messages) - 1)
            origins.append(own)
        choice = self.tool_choice or ToolChoice()
        output = self.output_config or OutputConfig()
        thinks = (self.thinking or Thinking()).type != "disabled"
        chat = self._chat(
            messages=messages,
            stop=self.stop_sequences,
            tools=[tool.for_chat() for tool in self.tools or []],
            tool_choice={"function": {"name": choice.name}} if choice.type == "tool" else choice.type,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=output.format or self.output_format,
            reasoning_effort=(output.effort or "medium") if thinks else "none",
        )
        return chat, origins


def _content(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": text}
    try:
        arguments = json.loads(text)
    except ValueError:  # it has only begun, or the limit cut it short
        arguments = {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _event(change: Change) -> Json:
    block = change.block
    event = {"type": f"content_block_{change.phase}", "index": block.index}
    if change.phase == "start":
        return event | {"content_block": _content(block, "")}
    if change.phase == "delta":
        kind, field = _DELTAS[block.kind]
        return event | {"delta": {"type": kind, field: change.piece}}
    return event


class MessagesReply(Reply):
    def __init__(self, name: str, choices: Sequence[Choice], body: MessagesBody, origins: Origins) -> None:
        super().__init__(name, choices, bool(body.stream), origins)
        self._head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": name}
        self._answer = Blocks()

    def _usage(self) -> Json:
        prompt, cached, completion = self.usage
        return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": completion}

    def _ending(self) -> Json:
        last = self._answer.last
        if isinstance(last.stopped_by, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stopped_by}
        return {"stop_reason": last.finish_reason and _STOP_REASONS[last.finish_reason], "stop_sequence": None}

    def opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def push(self, index: int, chunk: everlite.Chunk) -> list[Json]:
        changes = self._answer.push(chunk)
        self.held = self._answer.bytes
        return [_event(change) for change in changes] if self.streaming else []

    def closing(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [delta | self._forgotten(), {"type": "message_stop", **self._forgotten()}]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def whole(self) -> Json:
        return self._message() | self._forgotten()

    def _message(self) -> Json:
        content = [_content(block, block.text) for block in self._answer.all]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}
