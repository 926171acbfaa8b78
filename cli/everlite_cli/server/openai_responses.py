"""/v1/responses, as a translation of a chat."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import everlite
from everlite_cli.server.bodies import Fields, Json, Limit
from everlite_cli.server.choices import Choice
from everlite_cli.server.errors import ApiError
from everlite_cli.server.forgetting import Origins
from everlite_cli.server.openai_chat import (
    ChatBody,
    Reasoning,
    Translated,
    add_message,
    message_of,
    template_call,
    text_of,
)
from everlite_cli.server.replies import Block, Blocks, Change, Reply
from everlite_cli.server.store import Store

_TEXT_PARTS = ("input_text", "output_text", "text")
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED_AS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Item(Fields):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Json] | None = None
    summary: list[Json] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = ""
    output: str | list[Json] | None = None

    def add_to(self, messages: list[Json]) -> None:
        if self.type == "message":
            add_message(messages, self.role.replace("developer", "system"), text_of(self.content, _TEXT_PARTS))
        elif self.type == "reasoning":
            thought = text_of(self.content or self.summary, ["reasoning_text", "summary_text"])
            add_message(messages, "assistant", reasoning_content=thought)
        elif self.type == "function_call":
            add_message(
                messages, "assistant", tool_calls=[template_call(self.call_id, self.name or "", self.arguments)]
            )
        elif self.type == "function_call_output":
            add_message(messages, "tool", text_of(self.output, _TEXT_PARTS), tool_call_id=self.call_id)
        else:
            raise ApiError.unsupported(f"an item of type {self.type!r:.40}", "input")


class Text(Fields):
    format: Json | None = None


class Allowed(Fields):
    type: Literal["allowed_tools"]
    mode: str = "auto"
    tools: list[Json]


def _chat_tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise ApiError.unsupported(f"a tool of type {tool.get('type')!r:.40}", "tools")
    return {"function": tool}


class Named(Fields):
    type: Literal["function"]
    name: str


class Conversation(NamedTuple):
    messages: list[Json]  # without the instructions, which hold for one response only
    origins: Origins  # for the input's items, once the instructions stand first


class ResponsesBody(Translated):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = Translated.UNSUPPORTED | {
        "background": [False],
        "conversation": [],
        "prompt": [],
        "top_logprobs": [0],
    }

    input: str | list[Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Limit | None = None
    tools: list[Json] | None = None
    tool_choice: str | Named | Allowed | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    metadata: Json | None = None

    def conversation(self, store: Store) -> Conversation:
        messages: list[Json] = store.get(self.previous_response_id)["messages"] if self.previous_response_id else []
        indices = []
        for item in [Item(content=self.input)] if isinstance(self.input, str) else self.input:
            item.add_to(messages)
            indices.append(len(messages) - 1)
        added = len(self._instructed(messages)) - len(messages)
        return Conversation(messages, [[added + index] for index in indices])

    def _instructed(self, conversation: list[Json]) -> list[Json]:
        messages = list(conversation)
        if not self.instructions:
            return messages
        system = [{"role": "system", "content": self.instructions}]
        if messages and messages[0]["role"] == "system":
            add_message(system, **messages.pop(0))
        return system + messages

    def _tool_choice(self) -> Json | str | None:
        choice = self.tool_choice
        if isinstance(choice, Named):
            return {"function": {"name": choice.name}}
        if isinstance(choice, Allowed):
            allowed = {"mode": choice.mode, "tools": [_chat_tool(tool) for tool in choice.tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        return choice

    def chat(self, conversation: Conversation) -> ChatBody:
        return self._chat(
            messages=self._instructed(conversation.messages),
            max_completion_tokens=self.max_output_tokens,
            tools=[_chat_tool(tool) for tool in self.tools or []],
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text and self.text.format,
            reasoning_effort=self.reasoning and self.reasoning.effort,
            continue_final_message=False,  # an assistant's item is a finished one
        )


class ResponsesReply(Reply):
    def __init__(
        self, name: str, choices: Sequence[Choice], body: ResponsesBody, conversation: Conversation, store: Store
    ) -> None:
        super().__init__(name, choices, bool(body.stream), conversation.origins)
        self._conversation = conversation.messages
        self._store = None if body.store is False else store
        self._key = secrets.token_hex(16)
        self._answer = Blocks()
        self._reasoning_tokens = 0
        self._events = 0
        echoed = body.model_dump(include={"instructions", "max_output_tokens", "previous_response_id", "metadata"})
        echoed |= body.model_dump(include={"temperature", "top_p", "tool_choice"})
        self._head: Json = echoed | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "tools": body.tools or [],
            "tool_choice": echoed["tool_choice"] or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
        }

    def frame(self, event: Json) -> bytes:
        self._events += 1
        return super().frame(event | {"sequence_number": self._events - 1})

    def _response(self, status: str, **fields: Any) -> Json:
        return self._head | {"status": status, "output": [], "error": None, "incomplete_details": None, **fields}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _part(self, block: Block, text: str) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _item(self, block: Block, is_done: bool = True) -> Json:
        is_cut = self._answer.last.finish_reason == "length" and block is self._answer.all[-1]
        item = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if not is_done:
            item["status"] = "in_progress"
        if block.kind == "call":
            arguments = block.text if is_done else ""
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": arguments,
            }
        content = [self._part(block, block.text)] if is_done else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _changed(self, change: Change) -> list[Json]:
        block = change.block
        is_call = block.kind == "call"
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if not is_call:
            place["content_index"] = 0
        own = place | {"logprobs": []} if block.kind == "text" else place
        if change.phase == "delta":
            return [{"type": f"response.{_STREAMED_AS[block.kind]}.delta", **own, "delta": change.piece}]
        if change.phase == "start":
            item = {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, False)}
            part = {"type": "response.content_part.added", **place, "part": self._part(block, "")}
            return [item] if is_call else [item, part]
        done = {"type": f"response.{_STREAMED_AS[block.kind]}.done", **own}
        item = {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}
        if is_call:
            return [done | {"name": block.name, "arguments": block.text}, item]
        part = {"type": "response.content_part.done", **place, "part": self._part(block, block.text)}
        return [done | {"text": block.text}, part, item]

    def opening(self) -> list[Json]:
        return [
            {"type": f"response.{name}", "response": self._response("in_progress")}
            for name in ("created", "in_progress")
        ]

    def push(self, index: int, chunk: everlite.Chunk) -> list[Json]:
        changes = self._answer.push(chunk)
        self.held = self._answer.bytes
        if chunk.reasoning:
            self._reasoning_tokens += len(chunk.tokens)
        return [event for change in changes for event in self._changed(change)] if self.streaming else []

    def closing(self) -> list[Json]:
        response = self.whole()
        return [{"type": f"response.{response['status']}", "response": response, **self._forgotten()}]

    def failure(self, error: ApiError) -> list[Json]:
        """The openai client raises only on an event that has `error`."""
        body = error.body()
        return [{"type": "error", "code": error.code, "message": str(error), "param": error.param, **body}]

    def whole(self) -> Json:
        """Also stores it."""
        prompt, cached, completion = self.usage
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": completion,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + completion,
        }
        response = self._response("completed", output=[self._item(block) for block in self._answer.all], usage=usage)
        response |= self._forgotten()
        if self._answer.last.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if self._store:
            message = message_of(self._answer) | {"content": self._answer.text_of("text")}
            self._store.put(response["id"], {"response": response, "messages": [*self._conversation, message]})
        return response
