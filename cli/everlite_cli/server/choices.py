"""One choice of a request: an answer that a model writes, with its counts."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator
from typing import Any

import everlite

_SCORED_AT_ONCE = 32  # tokens, each with a row of logits


class Choice:
    """It is one stream from its first token to its last, so it keeps its place through thoughts and calls."""

    def __init__(self, model: everlite.Model, prompt: Any, limit: int, options: everlite.Options) -> None:
        self.model = model
        self.prompt = prompt
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.last = everlite.Chunk("", [])  # so far
        self._limit = limit
        self._options = options
        self._stream: everlite.Stream | None = None
        self._closed = False

    @property
    def forgotten(self) -> everlite.Forgotten:
        """Once it has ended."""
        return self.last.forgotten or everlite.Forgotten()

    def _keep(self, stream: everlite.Stream) -> everlite.Stream:
        self._stream = stream
        if self._closed:  # the client left while this thread was at work
            stream.close()
        return stream

    def encoded(self) -> list[int]:
        """Blocks."""
        return self.model.encode_prompt(self.prompt, **self._options)

    def start(self) -> None:
        """Blocks. Raises whatever is wrong with the request, before any of the response is sent."""
        stream = self._keep(self.model.stream(self.prompt, self._limit, **self._options))
        self.prompt_tokens = stream.prompt_tokens
        self.cached_tokens = stream.cached_tokens

    def close(self) -> None:
        self._closed = True
        if self._stream:
            self._stream.close()

    async def chunks(self) -> AsyncIterator[everlite.Chunk]:
        assert self._stream
        async for chunk in self._stream:
            self.completion_tokens += len(chunk.tokens)
            self.last = chunk
            yield chunk


class EchoingChoice(Choice):
    """Its chunks begin with the prompt. The first token has no logprob, so it has no entry."""

    def start(self) -> None:
        self.ids = self.encoded()
        self.prompt_tokens = len(self.ids)

    async def chunks(self) -> AsyncIterator[everlite.Chunk]:
        ids = self.ids
        count = self._options.get("logprobs")
        text = self.prompt if isinstance(self.prompt, str) else self.model.tokenizer.decode(ids, False)
        if count is None:
            await asyncio.to_thread(super().start)
            yield everlite.Chunk(text, [])
            async for chunk in super().chunks():
                yield chunk
            return
        session = self.model.session()
        for at in range(0, len(ids), _SCORED_AT_ONCE):
            rows = await asyncio.to_thread(session.logits, ids[at : at + _SCORED_AT_ONCE])
            following = ids[at + 1 : at + 1 + _SCORED_AT_ONCE]
            entries = [everlite.Logprobs.of(row, token, count) for row, token in zip(rows, following, strict=False)]
            yield everlite.Chunk("" if at else text, [], entries)
        await asyncio.to_thread(lambda: self._keep(session.stream((), self._limit, **self._options)))
        async for chunk in super().chunks():
            if isinstance(chunk.stopped_by, int) and not self.completion_tokens:
                # Scoring clients take the last entry for the generated token's, and drop it.
                yield dataclasses.replace(chunk, logprobs=[everlite.Logprobs.of(rows[-1], chunk.stopped_by, count)])
            else:
                yield chunk
