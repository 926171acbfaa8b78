"""One conversation."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import NDArray

from everlite._api import options, results, saved
from everlite._api.options import Options
from everlite._api.requests import Prompt, Request
from everlite._api.results import Chunk, Result
from everlite._api.stream import Stream, in_background
from everlite._engine.cache import Cache
from everlite._engine.jobs import AnyJob, Reading
from everlite.common import checks
from everlite.common.errors import Error
from everlite.format.bundle import PathLike
from everlite.text.template import Message

if TYPE_CHECKING:
    from everlite._api.model import Model


class Session:
    """Tokens that the model has seen, and their cache. Get one from `Model.session` or `Model.restore`.

    A session does one thing at a time: any call on it first stops an answer that is still streaming.
    """

    def __init__(self, model: "Model", cache: Cache, messages: Sequence[Message] = ()) -> None:
        self._model, self._cache, self._scheduler = model, cache, model._scheduler
        self._job: AnyJob | None = None
        self._messages = list(messages)
        self._answer: list[str] | None = None  # the text taken so far of the answer to those messages

    @contextmanager
    def _settled(self) -> Iterator[Cache]:
        """Holds the scheduler's turn, with the last job ended and what its owner never took undone."""
        with self._scheduler.turn.between_steps():
            if job := self._job:
                length = job.stop()
                self._scheduler.review()
                self._cache.truncate(length)
                self._job = None
            yield self._cache

    @property
    def tokens(self) -> list[int]:
        """Every token so far, the evicted ones too."""
        with self._scheduler.turn.between_steps():
            return self._cache.tokens[: self._job.settled_length if self._job else None].tolist()

    @property
    def messages(self) -> list[Message]:
        """The chat so far, with as much of the last answer as was taken."""
        answer = [] if self._answer is None else [{"role": "assistant", "content": "".join(self._answer)}]
        return [*self._messages, *answer]

    @property
    def evictions(self) -> int:
        return self._cache.progress.evictions

    @property
    def held(self) -> int:
        """How many tokens the cache holds now; at most the context."""
        return self._cache.progress.held

    def feed(self, ids: Sequence[int]) -> None:
        """Reads tokens."""
        self._read(ids, logits=False)

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """Reads tokens, and returns what the model predicts after each: [len(ids), vocabulary]."""
        return self._read(ids, logits=True)

    def _read(self, ids: Sequence[int], logits: bool) -> NDArray[np.float32]:
        vocabulary = self._model._manifest.vocabulary
        ids = checks.token_ids(ids, vocabulary)
        try:
            out = np.empty((len(ids) if logits else 0, vocabulary), np.float32)
        except MemoryError:
            raise Error(f"the logits of {len(ids)} tokens do not fit in memory; ask for fewer at a time") from None
        with self._settled() as cache:
            start = len(cache.tokens)
            cache.rule.require_room(start + len(ids))
            self._scheduler.require_room()
            cache.tokens.extend(ids)
            self._job = job = Reading(cache, start, out)
            self._scheduler.submit(job)
        try:
            self._scheduler.wait(job)
        finally:
            job.cancelled = True
        if not job.complete:
            raise job.error or Error("reading was cancelled, because its session was used for something else")
        return out

    def _start(self, prompt: Prompt, max_tokens: int | None, choices: Options, runs_ahead: bool = False) -> Stream:
        model, settings = self._model, options.settings(self._model, max_tokens, choices)
        with self._settled() as cache:
            history, first = self.messages, not cache.tokens
        request = Request.of(model, prompt, settings, history, first)
        answer = [settings.answer_prefix]
        with self._settled() as cache:
            self._scheduler.require_room()
            self._job = job = request.start(model, cache, whole=bool(request.messages))
            job.runs_ahead = runs_ahead
            self._scheduler.submit(job)
            if request.messages:
                self._messages, self._answer = request.messages, answer
        return Stream(self._scheduler, job, (lambda chunk: answer.append(chunk.text)) if request.messages else None)

    def stream(self, prompt: Prompt = (), max_tokens: int | None = 256, **choices: Unpack[Options]) -> Stream:
        """Answers a prompt, a chunk at a time. With `max_tokens=None` only a stop ends the answer.

        Text or token ids are appended to the session. Chat messages are the whole conversation, or, if they hold no
        system or assistant message, its next turn. Either way only new tokens are read.
        """
        return self._start(prompt, max_tokens, choices)

    def generate(self, prompt: Prompt = (), max_tokens: int | None = 256, **choices: Unpack[Options]) -> Result:
        """`stream`, joined."""
        with self._start(prompt, max_tokens, choices, runs_ahead=True) as stream:
            return results.join(stream)

    def astream(
        self, prompt: Prompt = (), max_tokens: int | None = 256, **choices: Unpack[Options]
    ) -> AsyncIterator[Chunk]:
        """`stream` for asyncio. It never blocks the event loop."""
        return in_background(lambda: self._start(prompt, max_tokens, choices))

    async def agenerate(self, prompt: Prompt = (), max_tokens: int | None = 256, **choices: Unpack[Options]) -> Result:
        """`generate` for asyncio."""
        return results.join([chunk async for chunk in self.astream(prompt, max_tokens, **choices)])

    def fork(self) -> "Session":
        """An independent copy."""
        with self._settled() as cache:
            return self._model._adopt(cache.fork(len(cache.tokens)), self.messages)

    def rewind(self, n: int) -> None:
        """Removes the last `n` tokens. What follows equals a run that never saw them.

        Going back over an eviction is quick as far as the start of a chat's last answer. Any further, the session's
        tokens are read again when it is next used. A chat forgets its messages, so resend them whole.
        """
        with self._settled() as cache:
            if checks.integer("n", n, 0) > len(cache.tokens):
                raise Error(f"cannot rewind {n} tokens; the session has {len(cache.tokens)}")
            if n:
                cache.truncate(len(cache.tokens) - n)
                self._messages, self._answer = [], None

    def save(self, file: PathLike) -> None:
        """Writes the session, whole or not at all. `Model.restore` reads it."""
        with self._settled() as cache:
            state = saved.capture(self._model, cache, self.messages)
        saved.write(state, file)
