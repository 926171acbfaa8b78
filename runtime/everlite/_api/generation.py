"""The job that writes an answer, and the iterator that hands it out."""

import time
from collections.abc import Callable, Iterator
from typing import Self

from everlite._api.options import Settings
from everlite._api.results import Chunk, FinishReason, Stats
from everlite._engine.cache import Cache
from everlite._engine.jobs import Job
from everlite._engine.scheduler import Scheduler
from everlite._native.litert import Array
from everlite._text.sampling import Logprobs, Sampler, logprobs
from everlite._text.stream import Detokenizer, StopStrings


class Generation(Job[Chunk]):
    """Each chosen token joins the session unread, and so becomes the next step's row."""

    def __init__(self, cache: Cache, start: int, settings: Settings, detokenizer: Detokenizer) -> None:
        """The prompt is the session's tokens from `start` on. The last of them must be unread."""
        super().__init__(cache, len(cache.tokens) - 1)
        self._settings, self._detokenizer = settings, detokenizer
        self._sampler, self._stops = Sampler(settings.sampling), StopStrings(settings.stop_strings)
        self._start, self._answer_at, self._before = start, len(cache.tokens), cache.progress
        self._began = time.perf_counter()
        self._first_at: float | None = None
        self._picks = 0
        self.delivered = 0  # tokens that the owner has taken
        if settings.max_tokens == 0:
            self._emit("", [], [], "length")

    def accept(self, logits: Array) -> None:
        for row in logits:
            self._choose(row)

    def _choose(self, logits: Array) -> None:
        settings, tokens = self._settings, self.cache.tokens
        generated = len(tokens) - self._answer_at
        token = self._sampler.pick(logits, tokens[-self.cache.rule.context :], generated)
        self._picks += 1
        self._first_at = self._first_at or time.perf_counter()
        if token in settings.stop_tokens:
            self._emit("", [], [], "stop")
            return
        tokens.append(token)
        scores = [] if settings.logprobs is None else [logprobs(logits, token, settings.logprobs)]
        full = generated + 1 == settings.max_tokens
        self._emit(self._detokenizer.push(token), [token], scores, "length" if full else None)

    def _emit(self, text: str, tokens: list[int], scores: list[Logprobs], reason: FinishReason | None) -> None:
        text = self._stops.push(text + self._detokenizer.flush() if reason else text, last=bool(reason))
        reason = "stop" if self._stops.found else reason
        asked = self._settings.logprobs is not None
        self.outbox.append(Chunk(text, tokens, scores if asked else None, reason, self._stats() if reason else None))
        self.done = bool(reason)

    def _stats(self) -> Stats:
        now = time.perf_counter()
        first = self._first_at or now
        prefill, decode = first - self._began, now - first
        return Stats(
            prompt_tokens=self._answer_at - self._start,
            cached_tokens=max(0, self._before.length - self._start),
            generated_tokens=len(self.cache.tokens) - self._answer_at,
            prefill_seconds=prefill,
            decode_seconds=decode,
            prefill_rate=(self._answer_at - self._before.length) / prefill if self._picks else 0.0,
            decode_rate=(self._picks - 1) / decode if self._picks > 1 else 0.0,
            evictions=self.cache.progress.evictions - self._before.evictions,
        )

    def abandon(self) -> None:
        self.cache.truncate(self._answer_at + self.delivered)


class Stream(Iterator[Chunk]):
    """The chunks of one answer. Closing it, or dropping it, stops the answer; the session keeps what was taken."""

    def __init__(self, scheduler: Scheduler, job: Generation, on_chunk: Callable[[Chunk], None]) -> None:
        self._scheduler, self._job, self._on_chunk = scheduler, job, on_chunk

    def __next__(self) -> Chunk:
        self._scheduler.wait(self._job)
        if not self._job.outbox or self._job.cancelled:
            raise StopIteration
        chunk = self._job.outbox.popleft()
        self._job.delivered += len(chunk.tokens)
        self._on_chunk(chunk)
        return chunk

    def close(self) -> None:
        self._job.cancelled = True

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
