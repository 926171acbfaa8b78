"""/v1/chat/completions. The other chat routes translate their requests into this one's."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

import everlite
from everlite_cli.server.bodies import Body, Fields, Json, validated
from everlite_cli.server.choices import Choice
from everlite_cli.server.errors import ApiError
from everlite_cli.server.openai_completions import ChoicesReply
from everlite_cli.server.replies import Blocks

_NO_THINKING = ("none", "minimal")  # efforts

Effort = Annotated[str, Field(max_length=32)]
# Short scalars only: a template may print them, and may loop over anything larger.
TemplateVariables = dict[str, bool | Annotated[str, Field(max_length=4096)] | None]


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class Allowed(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool]


class AllowedChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Arguments(Fields):
    name: str
    arguments: str | Json = ""


class Call(Fields):
    id: str | None = None
    function: Arguments


class Reasoning(Fields):
    effort: Effort | None = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # the same, as other servers name it
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        message = self.model_dump(exclude_none=True, exclude={"reasoning"})
        message["content"] = self.content or ""
        if self.role == "developer":
            message["role"] = "system"
        if isinstance(self.reasoning, str):
            message.setdefault("reasoning_content", self.reasoning)
        if not self.tool_calls:
            message.pop("tool_calls", None)
        return message


class ChatBody(Body):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = Body.UNSUPPORTED | {
        "audio": [],
        "function_call": ["none"],
        "functions": [[]],
        "modalities": [["text"]],
        "web_search_options": [],
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required", "any"] | Tool | AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: TemplateVariables | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def prompt(self) -> list[Json]:
        return [message.for_template() for message in self.messages]

    def limit(self, default: int) -> int:
        limit = super().limit(default)
        if not limit:
            raise ApiError(400, "max_tokens must be at least 1, or -1 for no limit", "max_tokens")
        return limit

    def _tool_options(self) -> everlite.Options:
        choice = self.tool_choice
        options: everlite.Options = {"tools": [tool.model_dump(exclude_none=True) for tool in self.tools or []]}
        options["parallel_tool_calls"] = self.parallel_tool_calls
        if isinstance(choice, Tool):
            options["tool_choice"] = "required"
            options["allowed_tools"] = [choice.function.name]
            options["parallel_tool_calls"] = False
        elif isinstance(choice, AllowedChoice):
            options["tool_choice"] = choice.allowed_tools.mode
            options["allowed_tools"] = [tool.function.name for tool in choice.allowed_tools.tools]
        else:
            options["tool_choice"] = "required" if choice == "any" else choice
        return options

    def _continues(self, is_constrained: bool) -> bool:
        """A constraint starts with the answer, so it would not fit words that are there already."""
        if self.continue_final_message is not None:
            return self.continue_final_message
        last = self.messages[-1]
        is_unfinished = last.role == "assistant" and bool(last.content) and not last.tool_calls
        return is_unfinished and not is_constrained and not self.add_generation_prompt

    def options(self) -> everlite.Options:
        options = super().options() | self._tool_options()
        variables: Json = {}
        effort = self.reasoning_effort or (self.reasoning and self.reasoning.effort)
        if effort:
            variables["enable_thinking"] = effort not in _NO_THINKING
        if effort and effort not in _NO_THINKING:
            variables["reasoning_effort"] = effort
        if self._continues(self.constraint is not None or options["tool_choice"] == "required"):
            variables["continue_final_message"] = True
        if self.add_generation_prompt is False:
            variables["add_generation_prompt"] = False
        options["template_variables"] = variables | (self.chat_template_kwargs or {})
        if self.logprobs:
            options["logprobs"] = self.top_logprobs or 0
        return options


class Translated(Body):
    """Another API's chat. It also takes the sampling fields of this one."""

    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = Body.UNSUPPORTED | {"n": [1]}

    chat_template_kwargs: TemplateVariables | None = None

    def _chat(self, **fields: Any) -> ChatBody:
        shared = self.model_dump(include=set(Translated.model_fields), by_alias=True)
        return validated(ChatBody, shared | {name: value for name, value in fields.items() if value is not None})


def add_message(messages: list[Json], role: str, content: str = "", **fields: Any) -> None:
    """Parts of one turn become one message, since many templates demand that the roles take turns."""
    if role == "tool" or not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": ""})
    message = messages[-1]
    message["content"] = "\n\n".join(filter(None, [message["content"], content]))
    for name, value in fields.items():
        message[name] = message[name] + value if name in message else value


def text_of(content: str | Sequence[Json] | None, kinds: Sequence[str]) -> str:
    """Of a string, or of parts whose type is one of `kinds`."""
    if isinstance(content, str):
        return content
    for part in content or []:
        if part.get("type") not in kinds or not isinstance(part.get("text"), str):
            raise ApiError(400, f"content must be text, and a part of type {part.get('type')!r:.40} is not", "content")
    return "\n\n".join(part["text"] for part in content or [])


class ChatReply(ChoicesReply):
    ID = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    def __init__(self, name: str, choices: Sequence[Choice], body: ChatBody) -> None:
        origins = [[index] for index in range(len(body.messages))]
        super().__init__(name, choices, body, bool(body.logprobs), origins)
        self._calls_begun: dict[int, int] = {}  # by each choice that has sent a chunk

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self._piece(token)
        entry: Json = {"token": piece, "logprob": logprob, "bytes": list(piece.encode())}
        if "\ufffd" in piece:  # part of a character has no text of its own, and so its bytes are not known
            entry["bytes"] = None
        return entry

    def _scores(self, index: int, entries: Sequence[everlite.Logprobs]) -> dict[str, list[Any]]:
        content = []
        for entry in entries:
            alternatives = [self._entry(token, logprob) for token, logprob in entry.top.items()]
            content.append(self._entry(entry.token, entry.logprob) | {"top_logprobs": alternatives})
        return {"content": content}

    def _delta(self, index: int, chunk: everlite.Chunk) -> Json:
        delta: Json = {}
        if index not in self._calls_begun:
            self._calls_begun[index] = 0
            delta["role"] = "assistant"
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.text:
            delta["content"] = chunk.text
        for call in chunk.tool_calls:
            piece: Json = {"function": {"arguments": call.arguments}}
            if call.index == self._calls_begun[index]:
                self._calls_begun[index] += 1
                piece = template_call(call.id, call.name, call.arguments)
            delta.setdefault("tool_calls", []).append({"index": call.index, **piece})
        return {"delta": delta}

    def _content(self, answer: Blocks) -> Json:
        return {"message": message_of(answer)}


def template_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def message_of(answer: Blocks) -> Json:
    message: Json = {"role": "assistant", "content": answer.text_of("text")}
    if reasoning := answer.text_of("reasoning"):
        message["reasoning_content"] = reasoning
    if answer.calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [template_call(call.call_id, call.name, call.text) for call in answer.calls]
    return message
