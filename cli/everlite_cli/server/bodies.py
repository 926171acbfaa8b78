"""Request bodies. Unknown fields are ignored, and known ones that cannot be honoured are refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request

import everlite
from everlite_cli.server.errors import ApiError

MAX_BODY_BYTES = 2 << 20
MAX_CHOICES = 16
MAX_TOKENS = 1 << 20
MAX_TOOLS = 128

Json = dict[str, Any]
Draft = str | everlite.Model
Limit = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Fields):
    include_usage: bool | None = None
    include_cache: bool | None = None  # ours: how full the cache is, in every chunk


class NamedSchema(_Fields):
    json_schema: Json = Field(default_factory=dict, alias="schema")


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def constraint(self) -> Json | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return {"type": "object"}
        if not self.json_schema:
            raise ApiError(400, "response_format.json_schema is missing", "response_format")
        return self.json_schema.json_schema


class Body(_Fields):
    """What both endpoints take."""

    # Fields that we know and cannot honour -> the values, besides null, that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {}

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Bias] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: str | list[str] | None = None
    response_format: ResponseFormat | None = None
    priority: int | None = None
    ignore_eos: bool | None = None
    draft: Literal["auto", "off", "ngram", "dflash"] | None = None

    def options(self, choice: int) -> everlite.Options:
        options: Any = self.model_dump(include={"temperature", "top_p", "min_p", "repetition_penalty", "priority"})
        options |= self.model_dump(include={"presence_penalty", "frequency_penalty"})
        result: everlite.Options = options
        result["top_k"] = self.top_k
        if self.top_k == -1:  # vLLM's way to say all
            result["top_k"] = 0
        result["stop"] = self.stop or None
        if self.seed is not None:
            result["seed"] = self.seed + choice
        result["logit_bias"] = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        result["ignore_stop_tokens"] = bool(self.ignore_eos)
        if self.response_format:
            result["json_schema"] = self.response_format.constraint
        return result


class CompletionBody(Body):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {"echo": [False], "suffix": [""], "best_of": [1]}

    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    def options(self, choice: int) -> everlite.Options:
        options = super().options(choice)
        options["logprobs"] = self.logprobs
        return options

    @property
    def prompts(self) -> list[Any]:
        """One for each choice."""
        prompts: list[Any] = [self.prompt]
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            prompts = list(self.prompt)
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise ApiError(400, f"a request may ask for at most {MAX_CHOICES} choices", "prompt")
        return [prompt for prompt in prompts for _ in range(self.n or 1)]


class Function(_Fields):
    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: Json | None = None


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class Arguments(_Fields):
    name: str
    arguments: str | Json


class Call(_Fields):
    id: str | None = None
    function: Arguments

    def for_template(self) -> Json:
        """The API sends arguments as a string, and templates expect an object."""
        arguments = self.function.arguments
        if isinstance(arguments, str):
            arguments = _parse(arguments or "{}", "a tool call's arguments")
        return {"id": self.id, "type": "function", "function": {"name": self.function.name, "arguments": arguments}}


class Message(_Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        message["content"] = self.content or ""
        if self.role == "developer":
            message["role"] = "system"
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message


class ChatBody(Body):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = {
        "audio": [],
        "function_call": ["none"],
        "functions": [[]],
        "modalities": [["text"]],
        "reasoning_effort": ["none"],
        "store": [False],
        "verbosity": ["medium"],
        "web_search_options": [],
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Literal["none"] | None = None
    # Short scalars only: a template may print them, and may loop over anything larger.
    chat_template_kwargs: dict[str, bool | Annotated[str, Field(max_length=4096)] | None] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.tool_choice not in (None, "none", "auto") and not self.callable_tools:
            raise ValueError("tool_choice asks for a tool that is not in tools")
        return self

    @property
    def callable_tools(self) -> list[Function]:
        if self.tool_choice == "none":
            return []
        functions = [tool.function for tool in self.tools or []]
        if isinstance(self.tool_choice, Tool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return functions

    def options(self, choice: int) -> everlite.Options:
        variables: Json = dict(self.chat_template_kwargs or {})
        if self.reasoning_effort:
            variables["enable_thinking"] = False
        if self.callable_tools:
            variables["tools"] = [tool.model_dump(exclude_none=True) for tool in self.tools or []]
        options = super().options(choice)
        options["template_variables"] = variables
        if self.logprobs:
            options["logprobs"] = self.top_logprobs or 0
        return options


B = TypeVar("B", bound=Body)


def _parse(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"{what} must be valid JSON: {error}") from None


async def read(request: Request, kind: type[B]) -> B:
    too_large = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    fields = _parse(bytes(data), "the body")
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    for name, harmless in kind.UNSUPPORTED.items():
        if fields.get(name) is not None and fields[name] not in harmless:
            raise ApiError(400, f"this server cannot honour {name}; leave it out", name, "unsupported_parameter")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(part) for part in first["loc"] if isinstance(part, int) or part.isidentifier())
        raise ApiError(400, f"{where or 'the body':.200}: {first['msg']}", where[:200] or None) from None
