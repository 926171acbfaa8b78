"""/v1/completions, and the envelope that it shares with /v1/chat/completions."""

import abc
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import msgspec
from pydantic import Field

import everlite
from everlite_cli.server.bodies import MAX_CHOICES, Body, Json, StreamOptions
from everlite_cli.server.choices import Choice, EchoingChoice
from everlite_cli.server.errors import ApiError
from everlite_cli.server.forgetting import Origins
from everlite_cli.server.replies import PIECE_BYTES, Blocks, Reply


class CompletionBody(Body):
    UNSUPPORTED: ClassVar[dict[str, list[Any]]] = Body.UNSUPPORTED | {"suffix": [""], "best_of": [1]}

    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool | None = None

    def options(self) -> everlite.Options:
        options = super().options()
        options["logprobs"] = self.logprobs
        return options

    @property
    def prompts(self) -> list[Any]:
        prompts: list[Any] = [self.prompt]
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            prompts = list(self.prompt)
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise ApiError(400, f"a request may ask for at most {MAX_CHOICES} choices", "prompt")
        return prompts


class ChoicesReply(Reply):
    END = b"data: [DONE]\n\n"
    ID: str
    WHOLE: str
    CHUNK: str

    def __init__(self, name: str, choices: Sequence[Choice], body: Body, logprobs: bool, origins: Origins) -> None:
        super().__init__(name, choices, bool(body.stream), origins)
        self._options = body.stream_options or StreamOptions()
        self._head = {"id": f"{self.ID}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self._model = choices[0].model
        self._logprobs = logprobs
        self._answers = [Blocks() for _ in choices]
        # Each choice's logprobs by column, encoded as they come: as objects they would take ten times the memory.
        self._columns: list[dict[str, list[msgspec.Raw]]] = [{} for _ in choices]

    def _piece(self, token: int) -> str:
        return self._model.tokenizer.decode([token], skip_special_tokens=False)

    @abc.abstractmethod
    def _scores(self, index: int, entries: Sequence[everlite.Logprobs]) -> dict[str, list[Any]]: ...

    @abc.abstractmethod
    def _delta(self, index: int, chunk: everlite.Chunk) -> Json: ...

    @abc.abstractmethod
    def _content(self, answer: Blocks) -> Json: ...

    def _usage(self) -> Json:
        prompt, cached, completion = self.usage
        totals = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return totals | {"prompt_tokens_details": {"cached_tokens": cached}}

    def push(self, index: int, chunk: everlite.Chunk) -> list[Json]:
        scores = self._scores(index, chunk.logprobs or []) if self._logprobs else None
        if not self.streaming:
            self._keep(index, chunk, scores or {})
            return []
        event = self._head | {"object": self.CHUNK}
        if self._options.include_cache:
            event["cache"] = {"held": chunk.held, "context": self._model.context, "evictions": chunk.evictions}
        elif not (chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs or chunk.finish_reason):
            return []
        if chunk.finish_reason:
            event |= self._forgotten(self.choices[index])
        choice = {"index": index, **self._delta(index, chunk), "logprobs": scores, "finish_reason": chunk.finish_reason}
        return [event | {"choices": [choice]}]

    def _keep(self, index: int, chunk: everlite.Chunk, scores: dict[str, list[Any]]) -> None:
        answer = self._answers[index]
        before = answer.bytes
        answer.push(chunk)
        self.held += answer.bytes - before
        for name, values in scores.items():
            encoded = [msgspec.Raw(msgspec.json.encode(value)) for value in values]
            self._columns[index].setdefault(name, []).extend(encoded)
            self.held += sum(PIECE_BYTES + len(raw) for raw in encoded)

    def closing(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [self._head | {"object": self.CHUNK, "choices": [], "usage": self._usage(), **self._forgotten()}]

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                **self._content(answer),
                "logprobs": self._columns[index] or None,
                "finish_reason": answer.last.finish_reason,
            }
            for index, answer in enumerate(self._answers)
        ]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage(), **self._forgotten()}


class CompletionReply(ChoicesReply):
    ID = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, name: str, choices: Sequence[Choice], body: CompletionBody) -> None:
        super().__init__(name, choices, body, body.logprobs is not None, origins=[])
        self._offsets: dict[int, int] = {}  # characters that each choice's logprobs have covered

    def _scores(self, index: int, entries: Sequence[everlite.Logprobs]) -> dict[str, list[Any]]:
        tokens = [self._piece(entry.token) for entry in entries]
        values: list[float | None] = [entry.logprob for entry in entries]
        # Reversed, so that of tokens which print alike the likeliest stays.
        top: list[Json | None] = [{self._piece(t): v for t, v in reversed(entry.top.items())} for entry in entries]
        choice = self.choices[index]
        if index not in self._offsets and isinstance(choice, EchoingChoice):
            tokens.insert(0, self._piece(choice.ids[0]))
            values.insert(0, None)
            top.insert(0, None)
        offsets = [self._offsets.get(index, 0)]
        for token in tokens:
            offsets.append(offsets[-1] + len(token))
        self._offsets[index] = offsets.pop()
        return {"tokens": tokens, "token_logprobs": values, "top_logprobs": top, "text_offset": offsets}

    def _delta(self, index: int, chunk: everlite.Chunk) -> Json:
        return {"text": chunk.text}

    def _content(self, answer: Blocks) -> Json:
        return {"text": answer.text_of("text")}
