"""The task that writes an answer."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from everlite._backends.backend import Backend, Outcome, Step
from everlite._chat.reader import Reader, Sorted
from everlite._speculative.planner import Choice, Drafting
from everlite._state.sequence import Sequence
from everlite._tasks.answer import Answer, Link
from everlite._tasks.forgotten import Chat, Forgotten
from everlite._tasks.results import Chunk, FinishReason, Stats
from everlite._tasks.text import TextTask
from everlite.common.arrays import Array
from everlite.text.constraint import Constraint
from everlite.text.sampling import Logprobs, Sampler, Sampling, logprobs
from everlite.text.stream import Detokenizer, StopStrings


@dataclass(frozen=True)
class Settings:
    max_tokens: int | None
    sampling: Sampling
    stop_strings: list[str]
    stop_tokens: frozenset[int]
    logprobs: int | None
    template_variables: Mapping[str, Any]
    priority: int
    constraint: Constraint | None  # at its start; each answer takes a copy
    answer_prefix: str
    draft: Choice
    reader: Reader | None = None  # at its start, if reasoning and calls are to be told from the text


class Generation(TextTask):
    """Each chosen token joins the sequence unread, and so becomes the next step's row."""

    def __init__(
        self,
        backend: Backend,
        sequence: Sequence,
        settings: Settings,
        detokenizer: Detokenizer,
        *,
        prompt_at: int,
        old_length: int,
        keeps_text: bool,
        chat: Chat | None = None,
    ) -> None:
        """The prompt is the tokens from `prompt_at` on. The session had the first `old_length` before this request."""
        answer_at = len(sequence.tokens)
        final_length = None
        if settings.max_tokens is not None:
            final_length = answer_at + settings.max_tokens
        super().__init__(backend, sequence, answer_at - 1, final_length, settings.priority)
        self.answer = Answer(detokenizer, StopStrings(settings.stop_strings), settings.reader, keeps_text)
        self.runs_ahead = False  # whether it goes on however little its owner has taken
        self.prompt_tokens = answer_at - prompt_at
        self.cached_tokens = max(0, sequence.progress.length - prompt_at)
        self._settings = settings
        self._chat = chat
        self._sampler = Sampler(settings.sampling)
        self._constraint = settings.constraint and settings.constraint.copy()
        self._answer_at = answer_at
        self._before = sequence.progress
        self._read_before = old_length - 1  # an answer's last token is never read, so reading it is no replay
        self._replayed = 0
        self._began = time.perf_counter()
        self._first_at: float | None = None
        self._drafting = Drafting(settings.draft, answer_at, final_length, settings.sampling.seed is not None)
        if settings.draft.sources:
            self.drafting = self._drafting
        if settings.max_tokens == 0:
            self._publish([], [], "length")

    @property
    def finished(self) -> bool:
        return bool(self.answer.newest.chunk.finish_reason)

    @property
    def backlog(self) -> int:
        return 0 if self.runs_ahead else self.answer.backlog

    @property
    def length(self) -> int:
        return self._answer_at + self.answer.newest.generated

    @property
    def settled_length(self) -> int:
        return self._answer_at + self.answer.taken.generated

    @property
    def rows_ready(self) -> int:
        """The prompt's last token takes a step alone, as it does when the rest is reused: a seed then repeats."""
        return max(1, super().rows_ready - 1)

    def stop(self) -> None:
        super().stop()
        self.answer.stop()

    def make_room(self) -> int:
        rows = super().make_room()
        self._replayed += rows
        return rows

    def accept(self, output: tuple[Step, Outcome]) -> int:
        step, outcome = output
        if step.parents:
            self._verify_draft(step, outcome)
            return len(step.tokens)
        start = self.sequence.progress.length
        self._commit(len(step.tokens), outcome)
        self._replayed += max(0, min(len(step.tokens), self._read_before - start))
        if step.outputs:
            self._choose(outcome.logits[0])
        return len(step.tokens)

    def _verify_draft(self, step: Step, outcome: Outcome) -> None:
        """Commits the rows whose tokens it chooses, just as plain steps would."""
        children = {(parent, step.tokens[row]): row for row, parent in enumerate(step.parents, 1)}
        row = 0
        while True:
            self._commit(1, outcome.only(row))
            token = self._choose(outcome.logits[row])
            if self.finished or (row, token) not in children:
                return
            row = children[row, token]
            self._drafting.accepted += 1

    def _pick(self, logits: Array, generated: int) -> int:
        tokens = self.sequence.tokens
        recent = tokens[-self.sequence.rule.context :]
        constraint = self._constraint
        if not constraint:
            return self._sampler.pick(logits, recent, generated)
        constraint.follow(tokens, self._answer_at)
        if constraint.is_loose:
            token = self._sampler.pick(logits, recent, generated)
            if constraint.allows(token):
                return token
        return self._sampler.pick(constraint.masked(logits), recent, generated, again=constraint.is_loose)

    def _choose(self, logits: Array) -> int:
        settings = self._settings
        constraint = self._constraint
        tokens = self.sequence.tokens
        generated = len(tokens) - self._answer_at
        token = self._pick(logits, generated)
        self._first_at = self._first_at or time.perf_counter()
        if token in (constraint or settings).stop_tokens:
            self._publish([], [], "stop", token)
            return token
        tokens.append(token)
        reason: FinishReason | None = None
        if constraint and constraint.advance(token):
            reason = "stop"
        elif generated + 1 == settings.max_tokens:
            reason = "length"
        reported = []
        if settings.logprobs is not None:
            reported.append(logprobs(logits, token, settings.logprobs))
        self._publish([token], reported, reason)
        return token

    def _publish(
        self, tokens: list[int], reported: list[Logprobs], reason: FinishReason | None, stop_token: int | None = None
    ) -> None:
        newest = self.answer.newest
        generated = newest.generated + len(tokens)
        detokenizer = newest.detokenizer.copy()
        stops = newest.stops.copy()
        text = "".join(map(detokenizer.push, tokens))
        if reason:
            text += detokenizer.flush()
        reader = newest.reader and newest.reader.copy()
        parts = reader.push(text, last=bool(reason)) if reader else Sorted(content=text)
        is_calling = bool(reader and reader.has_called)
        text = stops.push(parts.content, last=bool(reason) or is_calling)
        if stops.found:
            reason = "stop"
        elif reason == "stop" and is_calling:
            reason = "tool_calls"
        progress = self.sequence.progress
        forgotten = None
        stats = None
        if reason:
            forgotten = self._forgotten(generated)
            stats = self._stats(generated, newest.index + 1, forgotten.tokens)
        chunk = Chunk(
            text=text,
            tokens=tokens,
            logprobs=None if self._settings.logprobs is None else reported,
            finish_reason=reason,
            stats=stats,
            held=progress.held,
            evictions=progress.evictions,
            reasoning=parts.reasoning,
            tool_calls=parts.calls,
            stopped_by=stops.match or stop_token,
            forgotten=forgotten,
        )
        self.answer.publish(Link(newest.index + 1, generated, chunk, detokenizer, stops, reader))

    def _forgotten(self, generated: int) -> Forgotten:
        index = len(self._chat.messages) if self._chat else 0
        if self._settings.template_variables.get("continue_final_message"):
            index -= 1
        return Forgotten.of(self.sequence, self._answer_at + generated, self._chat, (index, self._answer_at))

    def _stats(self, generated: int, picks: int, forgotten: int) -> Stats:
        now = time.perf_counter()
        first_at = self._first_at or now
        prefill_seconds = first_at - self._began
        decode_seconds = now - first_at
        prefill_rate = 0.0
        decode_rate = 0.0
        if self._first_at:
            prefill_rate = (self._answer_at - self._before.length) / prefill_seconds
        if picks > 1:
            decode_rate = (picks - 1) / decode_seconds
        return Stats(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            generated_tokens=generated,
            prefill_seconds=prefill_seconds,
            decode_seconds=decode_seconds,
            prefill_rate=prefill_rate,
            decode_rate=decode_rate,
            evictions=self.sequence.progress.evictions - self._before.evictions,
            drafted=self._drafting.drafted,
            accepted=self._drafting.accepted,
            replayed_tokens=self._replayed,
            forgotten_tokens=forgotten,
        )
