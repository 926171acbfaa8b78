"""The job that writes an answer."""

import time

from everlite._api.options import Settings
from everlite._api.results import Chunk, FinishReason, Stats
from everlite._engine.cache import Cache
from everlite._engine.jobs import Job
from everlite._speculative.planner import Drafting
from everlite.common.arrays import Array
from everlite.text.sampling import Logprobs, Sampler, logprobs
from everlite.text.stream import Detokenizer, StopStrings


class Generation(Job[Chunk]):
    """Each chosen token joins the session unread, and so becomes the next step's row."""

    def __init__(self, cache: Cache, start: int, settings: Settings, detokenizer: Detokenizer) -> None:
        """The prompt is the session's tokens from `start` on. The last of them must be unread."""
        final_length = None if settings.max_tokens is None else len(cache.tokens) + settings.max_tokens
        super().__init__(cache, len(cache.tokens) - 1, final_length, settings.priority)
        self._settings, self._detokenizer = settings, detokenizer
        self._sampler, self._stops = Sampler(settings.sampling), StopStrings(settings.stop_strings)
        self._answer_at, self._before = len(cache.tokens), cache.progress
        self._constraint = settings.constraint and settings.constraint.copy()
        self.prompt_tokens, self.cached_tokens = len(cache.tokens) - start, max(0, cache.progress.length - start)
        self._began = time.perf_counter()
        self._first_at: float | None = None
        self._picks = 0
        self._delivered = 0  # tokens that the owner has taken
        self._drafting = Drafting(settings.draft, self._answer_at, final_length, settings.sampling.seed is not None)
        self.drafting = self._drafting if settings.draft.sources else None
        if settings.max_tokens == 0:
            self._emit("", [], [], "length")

    @property
    def rows_ready(self) -> int:
        """The prompt's last token takes a step alone, as it does when the rest is reused: a seed then repeats."""
        return max(1, self.cache.unread - 1)

    @property
    def settled_length(self) -> int:
        return self._answer_at + self._delivered

    def received(self, item: Chunk) -> None:
        self._delivered += len(item.tokens)

    def accept(self, logits: Array) -> None:
        for row in logits:
            self._choose(row)

    def _choose(self, logits: Array) -> None:
        settings, tokens = self._settings, self.cache.tokens
        generated = len(tokens) - self._answer_at
        constraint = self._constraint
        token = self._sampler.pick(
            constraint.masked(logits) if constraint else logits, tokens[-self.cache.rule.context :], generated
        )
        self._picks += 1
        self._first_at = self._first_at or time.perf_counter()
        if token in (constraint.stop_tokens if constraint else settings.stop_tokens):
            self._emit("", [], [], "stop")
            return
        tokens.append(token)
        scores = [] if settings.logprobs is None else [logprobs(logits, token, settings.logprobs)]
        complete, full = constraint and constraint.advance(token), generated + 1 == settings.max_tokens
        self._emit(self._detokenizer.push(token), [token], scores, "stop" if complete else "length" if full else None)

    def _emit(self, text: str, tokens: list[int], scores: list[Logprobs], reason: FinishReason | None) -> None:
        text = self._stops.push(text + self._detokenizer.flush() if reason else text, last=bool(reason))
        reason = "stop" if self._stops.found else reason
        asked, progress = None if self._settings.logprobs is None else scores, self.cache.progress
        stats = self._stats() if reason else None
        self.outbox.append(Chunk(text, tokens, asked, reason, stats, progress.held, progress.evictions))
        self.done = bool(reason)

    def _stats(self) -> Stats:
        now = time.perf_counter()
        first = self._first_at or now
        prefill, decode = first - self._began, now - first
        return Stats(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            generated_tokens=len(self.cache.tokens) - self._answer_at,
            prefill_seconds=prefill,
            decode_seconds=decode,
            prefill_rate=(self._answer_at - self._before.length) / prefill if self._picks else 0.0,
            decode_rate=(self._picks - 1) / decode if self._picks > 1 else 0.0,
            evictions=self.cache.progress.evictions - self._before.evictions,
            drafted=self._drafting.drafted,
            accepted=self._drafting.accepted,
        )
