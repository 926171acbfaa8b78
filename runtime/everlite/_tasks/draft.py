"""Drafts with a smaller model that has the same tokenizer. Its own scheduler runs the steps."""

import dataclasses
import weakref
from array import array
from dataclasses import dataclass

from everlite._backends.backend import Backend, Outcome, Step
from everlite._engine.scheduler import Scheduler
from everlite._speculative.guesses import Guesses, likeliest
from everlite._state.eviction import Rule
from everlite._state.memory import Memory
from everlite._state.sequence import Sequence
from everlite._tasks.text import CHUNK, TextTask
from everlite.common.arrays import common_prefix

_DEEPEST = 7  # tokens
_WORTH_A_STEP = 0.5  # it goes deeper while its whole guess is more likely than this


class Draft(TextTask):
    """Follows its own likeliest tokens. It is never resumed, so after an interrupt only its sequence must be whole."""

    def __init__(self, backend: Backend, sequence: Sequence, vocabulary: int, depth: int, guesses: Guesses) -> None:
        super().__init__(backend, sequence, len(sequence.tokens) - 1, None)
        self._vocabulary = vocabulary
        self._depth = min(depth, _DEEPEST)
        self._guesses = guesses
        self._path: tuple[int, ...] = ()
        self._chance = 1.0
        self._finished = False

    @property
    def finished(self) -> bool:
        rule = self.sequence.rule
        return self._finished or (rule.on_full == "error" and self.length > rule.context)

    @property
    def length(self) -> int:
        return len(self.sequence.tokens)

    @property
    def settled_length(self) -> int:
        return self.length

    def plan(self, most_rows: int) -> Step:
        step = super().plan(most_rows)
        known = [token if token < self._vocabulary else 0 for token in step.tokens]
        return dataclasses.replace(step, tokens=known)

    def accept(self, output: tuple[Step, Outcome]) -> int:
        step, outcome = output
        self._commit(len(step.tokens), outcome)
        if not step.outputs:
            self._finished = len(step.tokens) == CHUNK  # it catches up a chunk at a time, and holds no one up
            return len(step.tokens)
        best, chances = likeliest(outcome.logits[:, : self._vocabulary], 2)
        for token, chance in zip(best[0].tolist(), chances[0].tolist(), strict=True):
            self._guesses[(*self._path, token)] = chance
        self._path += (int(best[0, 0]),)
        self._chance *= chances[0, 0]
        self._finished = len(self._path) >= self._depth or self._chance < _WORTH_A_STEP
        self.sequence.tokens.append(self._path[-1])
        return len(step.tokens)


@dataclass(frozen=True)
class _Follower:
    """The smaller model's sequence for one of the larger's. It leaves out `skipped` tokens after the sinks."""

    sequence: Sequence
    skipped: int


def _without(leader: Sequence, skipped: int) -> "array[int]":
    keep = leader.rule.keep
    return leader.tokens[:keep] + leader.tokens[keep + skipped :]


class SmallerModel:
    free = False

    def __init__(
        self, scheduler: Scheduler[TextTask], backend: Backend, memory: Memory, rule: Rule, vocabulary: int
    ) -> None:
        """All are the smaller model's. `vocabulary` counts the tokens that both models have."""
        self._scheduler = scheduler
        self._backend = backend
        self._memory = memory
        self._rule = rule
        self._vocabulary = vocabulary
        self._followers: weakref.WeakKeyDictionary[Sequence, _Follower] = weakref.WeakKeyDictionary()

    def guess(self, steps: list[Step], depths: list[int]) -> list[Guesses]:
        return [self._guess(step.sequence, depth) for step, depth in zip(steps, depths, strict=True)]

    def _guess(self, leader: Sequence, depth: int) -> Guesses:
        guesses: Guesses = {}

        def start() -> Draft:
            return Draft(self._backend, self._follow(leader), self._vocabulary, depth, guesses)

        if depth:
            self._scheduler.complete_if_free(start, CHUNK)
        return guesses

    def _is_useful(self, follower: _Follower, leader: Sequence) -> bool:
        """Not if it would need a replay, or has grown long."""
        if not 0 <= leader.progress.dropped - follower.skipped <= 2 * leader.rule.context:
            return False
        shared = common_prefix(follower.sequence.tokens, _without(leader, follower.skipped)[:-1])
        return follower.sequence.reusable(shared) > 0

    def _follow(self, leader: Sequence) -> Sequence:
        follower = self._followers.get(leader)
        if not follower or not self._is_useful(follower, leader):
            follower = _Follower(Sequence(self._backend.new_state, self._rule), leader.progress.dropped)
            self._followers[leader] = follower
        tokens = _without(leader, follower.skipped)
        follower.sequence.follow(tokens, len(tokens), self._rule)
        self._memory.touch(follower.sequence)
        return follower.sequence
