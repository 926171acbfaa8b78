"""One choice of a request: runs the model, and gives what it writes as OpenAI's deltas."""

import asyncio
import secrets
import string
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import everlite
from everlite_cli.server.bodies import ChatBody, Json
from everlite_cli.server.errors import ApiError
from everlite_cli.server.markup import THINK, Markup
from everlite_cli.server.tools import ToolFormat

_BETWEEN_CALLS = 24  # tokens in which a model must end its turn or begin another call
_CALL_ID_LETTERS = 9  # Mistral's templates insist on nine letters or digits


@dataclass
class Event:
    delta: Json
    logprobs: list[everlite.Logprobs] = field(default_factory=list)
    finish_reason: str | None = None
    chunk: everlite.Chunk | None = None  # that it came from


class Choice:
    """Plain text, for /v1/completions."""

    def __init__(self, model: everlite.Model, prompt: Any, limit: int, options: everlite.Options) -> None:
        self.model = model
        self.prompt = prompt
        self._limit = limit
        self._options = options
        self._stream: everlite.Stream | None = None
        self._closed = False
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.completion_tokens = 0

    def _open(self, limit: int, changes: everlite.Options) -> None:
        """Blocks. Later streams of a choice continue its first, whose cache they find by its prefix."""
        if self._stream:
            self._stream.close()
        remaining = self._limit - self.completion_tokens
        stream = self.model.stream(self.prompt, min(limit, remaining), **self._options | changes)
        if not self._stream:
            self.prompt_tokens = stream.prompt_tokens
            self.cached_tokens = stream.cached_tokens
        self._stream = stream
        if self._closed:  # the client left while this thread was at work
            stream.close()

    def start(self) -> None:
        """Blocks. Raises whatever is wrong with the request, before any of the response is sent."""
        self._open(self._limit, {})

    def close(self) -> None:
        self._closed = True
        if self._stream:
            self._stream.close()

    async def _chunks(self) -> AsyncIterator[everlite.Chunk]:
        assert self._stream
        async for chunk in self._stream:
            self.completion_tokens += len(chunk.tokens)
            yield chunk

    async def events(self) -> AsyncIterator[Event]:
        async for chunk in self._chunks():
            yield Event({"content": chunk.text}, chunk.logprobs or [], chunk.finish_reason, chunk)


class ChatChoice(Choice):
    """The model writes freely until it begins a tool call. The call is then held to the tools' schemas."""

    def __init__(
        self, model: everlite.Model, body: ChatBody, limit: int, options: everlite.Options, tools: ToolFormat | None
    ) -> None:
        super().__init__(model, [message.for_template() for message in body.messages], limit, options)
        self._structured = self._options.get("json_schema") is not None
        self._forced = body.tool_choice not in (None, "none", "auto")
        self._several = body.parallel_tool_calls is not False and isinstance(body.tool_choice, str | None)
        self._thinking = False  # the prompt has opened the reasoning
        self._tools: ToolFormat | None = None
        self._schema: Json | None = None  # of one call
        if not body.callable_tools:
            return
        if not tools:
            raise ApiError(400, "this model's chat template does not support tools", "tools")
        if self._structured and not self._forced:
            raise ApiError(400, "response_format cannot be combined with tools that the model may choose", "tools")
        self._tools = tools
        self._schema = tools.schema(body.callable_tools)

    def _open_call(self, prefix: str, limit: int) -> None:
        self._open(limit, {"answer_prefix": prefix, "json_schema": self._schema, "stop": None, "logprobs": None})

    def start(self) -> None:
        if self._tools and self._forced:
            self._open_call(self._tools.opening, self._limit)
            return
        if self._schema:  # a schema that cannot be followed is the request's fault, so find out now
            self.model.generate([0], 0, json_schema=self._schema)
        super().start()
        tokenizer = self.model.tokenizer
        prompt = tokenizer.encode_chat([{"role": "user", "content": "a"}], self._options.get("template_variables"))
        ending = tokenizer.decode(prompt[-16:])
        self._thinking = not self._structured and ending.rstrip().endswith(THINK)

    async def events(self) -> AsyncIterator[Event]:
        tools = self._tools
        if not tools:
            async for event in self._free_text(Markup(self._thinking, marker=None)):
                yield event
            return
        written = ""  # the answer so far, which each new stream continues
        calls = 0
        while True:
            if self._forced and not calls:
                written = tools.opening
            else:
                markup = Markup(self._thinking and not calls, tools.marker)
                async for event in self._free_text(markup):
                    if not calls:
                        yield event
                if not markup.calling:
                    break
                written += markup.text + tools.call_start
                await asyncio.to_thread(self._open_call, written, self._limit)
            async for event in self._call(tools, calls):
                if event.chunk:
                    written += event.chunk.text
                yield event
                if event.finish_reason:
                    return
            calls += 1
            if not (self._several and tools.marker):
                break
            await asyncio.to_thread(self._open, _BETWEEN_CALLS, {"answer_prefix": written, "json_schema": None})
        if calls:
            yield Event({}, finish_reason="tool_calls")

    async def _free_text(self, markup: Markup) -> AsyncIterator[Event]:
        async for chunk in self._chunks():
            delta: Json = dict(markup.push(chunk.text, last=bool(chunk.finish_reason)))
            if markup.calling:
                yield Event(delta, chunk.logprobs or [], chunk=chunk)
                return
            yield Event(delta, chunk.logprobs or [], chunk.finish_reason, chunk)

    async def _call(self, tools: ToolFormat, index: int) -> AsyncIterator[Event]:
        """Ends with a finish reason only if the limit cut the call short."""
        text = ""
        sent: int | None = None  # characters of the arguments; None until the name has gone
        async for chunk in self._chunks():
            text += chunk.text
            event = Event({}, chunk=chunk)
            parts = tools.split_call(text)
            if parts:
                name, rest = parts
                arguments = rest.removesuffix("}")  # the last brace may be the call's own
                call: Json = {"index": index, "function": {"arguments": arguments[sent:]}}
                if sent is None:
                    call["id"] = "".join(secrets.choice(string.ascii_letters) for _ in range(_CALL_ID_LETTERS))
                    call["type"] = "function"
                    call["function"]["name"] = name
                event.delta["tool_calls"] = [call]
                sent = len(arguments)
            if chunk.finish_reason == "length":
                event.finish_reason = "length"
            yield event
