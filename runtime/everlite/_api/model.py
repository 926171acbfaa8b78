"""A loaded model."""

import functools
import weakref
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn, Self, Unpack, overload

import numpy as np

from everlite._api import options, results, saved
from everlite._api.options import Options
from everlite._api.requests import Prompt, Request
from everlite._api.results import Chunk, Result
from everlite._api.session import Session
from everlite._api.stream import Stream, in_background
from everlite._engine.cache import Cache
from everlite._engine.eviction import Rule, Turns
from everlite._engine.executor import Executor
from everlite._engine.memory import Memory
from everlite._engine.old_scheduler import Scheduler
from everlite._engine.policy import Policy
from everlite._engine.status import Status
from everlite._native.litert import CompiledModel
from everlite._speculative.dflash import DFlash
from everlite._speculative.ngram import Lookup
from everlite._speculative.planner import Choice
from everlite._speculative.smaller import SmallerModel
from everlite.common.errors import Error
from everlite.foreign.executor import StaticExecutor
from everlite.format.bundle import Bundle, PathLike
from everlite.format.manifest import GRAPH, Manifest
from everlite.text.constraint import Schemas
from everlite.text.opening import open_tokenizer
from everlite.text.stream import Detokenizer
from everlite.text.template import Message

_ATTENTION_COST = 4  # a byte of cache takes about as long to read as this many bytes of weights


def _is_batch(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(p, str | list | tuple | np.ndarray) for p in prompt[:1])


class Model:
    """Weights, a tokenizer and an eviction rule. Get one from `load`. Any thread may use it at any time."""

    def __init__(
        self,
        bundle: Bundle[Manifest],
        compiled: CompiledModel,
        rule: Rule,
        threads: int,
        memory: int,
        max_sessions: int,
        queue: int,
    ) -> None:
        self._manifest = manifest = bundle.manifest
        self._rule = rule
        self.path, self.threads, self.max_sessions = bundle.folder, threads, max_sessions
        self.context, self.keep, self.drop = rule.context, rule.keep, rule.drop
        self.tokenizer = tokenizer = open_tokenizer(bundle)
        token_bytes = sum(bank.slot_bytes for bank in manifest.banks)
        policy = Policy(most_padding=manifest.files[GRAPH].size // (_ATTENTION_COST * token_bytes))
        executor = (
            StaticExecutor(compiled, bundle, rule, threads) if manifest.static else Executor(compiled, manifest, rule)
        )
        self._scheduler = Scheduler(executor, Memory(memory), policy, max_sessions, queue)
        is_blank = functools.cache(lambda token: tokenizer.decode([token], skip_special_tokens=False).isspace())
        self._turns = Turns(frozenset(manifest.stop_tokens), is_blank)
        self._schemas = Schemas(tokenizer.source, manifest.vocabulary, manifest.stop_tokens)
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._drafts = {"auto": Choice([Lookup()]), "off": Choice([]), "ngram": Choice([Lookup()], always=True)}
        if manifest.drafter:
            dflash = DFlash(self._scheduler.executor, manifest.drafter, bundle)
            self._drafts |= {"auto": Choice([Lookup(), dflash]), "dflash": Choice([dflash], always=True)}
        self._as_draft: weakref.WeakKeyDictionary[Model, Choice] = weakref.WeakKeyDictionary()  # for other models

    def _draft_choice(self, draft: object) -> Choice:
        if self._manifest.static and draft in ("auto", "off"):
            return self._drafts["off"]
        if self._manifest.static or (isinstance(draft, Model) and draft._manifest.static):
            raise Error("a graph with static shapes gives logits for one token at a time, so drafting is not for it")
        if isinstance(draft, Model):
            if not draft._scheduler.executor.model.close.alive:
                raise Error("the draft model is closed; load it again")
            if self not in draft._as_draft:
                if not self.tokenizer.same_tokens(draft.tokenizer):
                    raise Error(f"{draft._manifest.source} has another tokenizer, so it cannot draft for this model")
                draft._as_draft[self] = Choice([SmallerModel(draft._scheduler, self._manifest.vocabulary)], always=True)
            return draft._as_draft[self]
        if isinstance(draft, str) and draft in self._drafts:
            return self._drafts[draft]
        if isinstance(draft, str) and draft == "dflash":
            raise Error("this model has no DFlash drafter; export it with one (--drafter)")
        raise Error(f'draft must be "auto", "off", "ngram", "dflash" or a loaded model, not {draft!r:.40}')

    def _detokenizer(self, continues: bool) -> Detokenizer:
        return Detokenizer(self.tokenizer.decode_ids, self._anchor, continues)

    def _adopt(self, cache: Cache, messages: Sequence[Message]) -> Session:
        """A session for a cache that is full already, and so counts against the budget."""
        with self._scheduler.turn.between_steps():
            self._scheduler.memory.touch(cache)
            self._scheduler.review(arrivals=True)
        return Session(self, cache, messages)

    def session(self) -> Session:
        """A new, empty conversation."""
        return Session(self, self._scheduler.executor.new_cache())

    def restore(self, file: PathLike) -> Session:
        """The session that `Session.save` wrote, with the same export and the same eviction settings."""
        cache = self._scheduler.executor.new_cache()
        return self._adopt(cache, saved.read(self, cache, file))

    def _start(
        self, prompts: Sequence[Any], max_tokens: int | None, choices: Options, runs_ahead: bool
    ) -> list[Stream]:
        settings, scheduler = options.settings(self, max_tokens, choices), self._scheduler
        requests = [Request.of(self, prompt, settings, history=[], first=True) for prompt in prompts]
        with scheduler.turn.between_steps():
            scheduler.require_room()
            jobs = []
            for request in requests:
                running = [job.cache for job in scheduler.active]
                cache = scheduler.memory.with_prefix(request.ids, request.rule or self._rule, running)
                jobs.append(request.start(self, cache or scheduler.executor.new_cache(), whole=True))
                jobs[-1].cache.anonymous, jobs[-1].runs_ahead = True, runs_ahead
            scheduler.submit(*jobs)
        return [Stream(scheduler, job) for job in jobs]

    def stream(self, prompt: Prompt, max_tokens: int | None = 256, **choices: Unpack[Options]) -> Stream:
        """`Session.stream` with no session. A prefix that a recent request has read is not read again."""
        return self._start([prompt], max_tokens, choices, runs_ahead=False)[0]

    @overload
    def generate(self, prompt: Prompt, max_tokens: int | None = ..., **choices: Unpack[Options]) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], max_tokens: int | None = ..., **choices: Unpack[Options]
    ) -> list[Result]: ...
    def generate(self, prompt: Any, max_tokens: int | None = 256, **choices: Unpack[Options]) -> Result | list[Result]:
        """`stream`, joined. A list of prompts shares its steps, and gives a list of results."""
        with ExitStack() as stack:
            streams = self._start(prompt if _is_batch(prompt) else [prompt], max_tokens, choices, runs_ahead=True)
            joined = [results.join(stream) for stream in [stack.enter_context(stream) for stream in streams]]
        return joined if _is_batch(prompt) else joined[0]

    def astream(self, prompt: Prompt, max_tokens: int | None = 256, **choices: Unpack[Options]) -> AsyncIterator[Chunk]:
        """`stream` for asyncio. It never blocks the event loop."""
        return in_background(lambda: self.stream(prompt, max_tokens, **choices))

    async def agenerate(self, prompt: Prompt, max_tokens: int | None = 256, **choices: Unpack[Options]) -> Result:
        """`generate` for asyncio, for one prompt. Those that are awaited together share their steps."""
        return results.join([chunk async for chunk in self.astream(prompt, max_tokens, **choices)])

    def transcribe(self, *_: object, **__: object) -> NoReturn:
        raise Error(f"{self._manifest.source} is a text model, so it cannot transcribe")

    def status(self) -> Status:
        """Waits for the current step to end."""
        s = self._scheduler
        with s.turn.between_steps():
            s.review()
            return Status(
                len(s.active), s.waiting, s.memory.used, s.counters.steps, s.counters.rows, s.memory.set_aside
            )

    def close(self) -> None:
        """Frees the weights and the threads."""
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
