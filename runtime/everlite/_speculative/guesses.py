"""What a source of drafts gives, and how far it is believed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from everlite._engine.cache import Step
from everlite.common.arrays import Array

# A tree of continuations: tokens -> the chance of the last one, given the others. A parent comes before its children.
Guesses = dict[tuple[int, ...], float]

_BINS, _PRIOR_TRIALS, _MEMORY, _SUREST = 10, 4, 0.95, 0.98


class Source(Protocol):
    free: bool  # whether a guess costs next to nothing

    def guess(self, steps: Sequence[Step], depths: Sequence[int]) -> list[Guesses]:
        """What may follow each step's one token, up to that many tokens deep. Changes no session."""


def likeliest(scores: Array, count: int) -> tuple[Array, Array]:
    """Of each row of logits, the best indices in falling order, and their probabilities."""
    count = min(count, scores.shape[1])
    rows = np.arange(len(scores))[:, None]
    best = np.argpartition(scores, -count, axis=1)[:, -count:]
    best = best[rows, np.argsort(-scores[rows, best], axis=1)]
    weights = np.exp(scores - scores[rows, best[:, :1]])
    return best, weights[rows, best] / weights.sum(axis=1, keepdims=True)


class Record:
    """One source's recent hits in one answer, by the chance that it claimed. A guess need not be verified to count."""

    def __init__(self) -> None:
        self._excess: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])  # hits over the claims; trials
        self._last: tuple[int, Guesses] = 0, {}

    def chances(self, guesses: Guesses, tokens: Sequence[int]) -> Guesses:
        """The chance that each whole path follows `tokens`, which also show how the last guesses fared."""
        at, last = self._last
        truth = tuple(tokens[at : at + len(last)])
        for path, claim in last.items():
            if len(path) <= len(truth) and path[:-1] == truth[: len(path) - 1]:
                tally = self._excess[int(claim * _BINS)]
                tally[:] = tally[0] * _MEMORY + (path[-1] == truth[len(path) - 1]) - claim, tally[1] * _MEMORY + 1
        self._last = len(tokens), guesses
        result: Guesses = {}
        for path, claim in guesses.items():
            excess, trials = self._excess[int(claim * _BINS)]
            result[path] = result.get(path[:-1], 1) * min(max(claim + excess / (trials + _PRIOR_TRIALS), 0), _SUREST)
        return result
