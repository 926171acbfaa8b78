"""Drafts with a smaller model that has the same tokenizer."""

import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from everlite._engine.cache import Cache, Step
from everlite._engine.old_scheduler import Scheduler
from everlite._engine.policy import CHUNK
from everlite._speculative.guesses import Guesses, likeliest
from everlite.common.arrays import common_prefix

_DEEPEST, _WORTH_A_STEP = 7, 0.5  # it goes deeper while its whole guess is more likely than this


@dataclass
class _Follower:
    """The smaller model's cache for one session. It leaves out `skipped` tokens after the kept ones."""

    cache: Cache
    skipped: int


class SmallerModel:
    free = False

    def __init__(self, scheduler: Scheduler, vocabulary: int) -> None:
        """`scheduler` is the smaller model's, and `vocabulary` the larger's."""
        self._scheduler = scheduler
        self._vocabulary = min(vocabulary, scheduler.executor.manifest.vocabulary)
        self._followers: weakref.WeakKeyDictionary[Cache, _Follower] = weakref.WeakKeyDictionary()

    def guess(self, steps: Sequence[Step], depths: Sequence[int]) -> list[Guesses]:
        with self._scheduler.turn.if_free() as free:
            return [
                self._guess(step, depth) if free and depth else {} for step, depth in zip(steps, depths, strict=True)
            ]

    def _follow(self, step: Step) -> Cache:
        """A cache with the session's tokens. It starts afresh, from those that the session holds, when it would
        otherwise need a replay or has grown long."""
        session = step.cache

        def tokens(skipped: int) -> "array[int]":
            return session.tokens[: session.rule.keep] + session.tokens[session.rule.keep + skipped :]

        follower, shared = self._followers.get(session), 0
        if follower and follower.skipped <= step.dropped <= follower.skipped + 2 * session.rule.context:
            shared = follower.cache.reusable(common_prefix(follower.cache.tokens, tokens(follower.skipped)[:-1]))
        if not follower or not shared:
            follower = self._followers[session] = _Follower(self._scheduler.executor.new_cache(), step.dropped)
        follower.cache.truncate(shared)
        follower.cache.tokens.extend(tokens(follower.skipped)[shared:])
        self._scheduler.memory.touch(follower.cache)
        return follower.cache

    def _guess(self, session: Step, depth: int) -> Guesses:
        cache, executor, guesses, chance = self._follow(session), self._scheduler.executor, Guesses(), 1.0
        cache.bring_back()
        path: tuple[int, ...] = ()
        while True:
            if len(cache.tokens) > cache.rule.context and cache.rule.on_full == "error":
                return guesses
            step = cache.plan(CHUNK, len(cache.tokens) - 1)
            if path and step.dropped != cache.progress.dropped:  # a wrong guess could not be undone cheaply
                return guesses
            known = [token if token < self._vocabulary else 0 for token in step.tokens]
            (outcome,) = executor.run([Step(cache, known, step.dropped, step.outputs)])
            cache.commit(step, outcome.rows)
            if cache.unread and len(step.tokens) == CHUNK:  # it catches up a chunk at a time, and holds no one up
                return guesses
            if cache.unread:
                continue
            ids, chances = (values[0].tolist() for values in likeliest(outcome.logits[:, : self._vocabulary], 2))
            guesses |= {(*path, token): p for token, p in zip(ids, chances, strict=True)}
            path, chance = (*path, ids[0]), chance * chances[0]
            if len(path) >= min(depth, _DEEPEST) or chance < _WORTH_A_STEP:
                return guesses
            cache.tokens.append(ids[0])
