"""What a source of drafts gives, and how far it is believed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from everlite._backends.backend import Step
from everlite.common.arrays import Array

# A tree of continuations: tokens -> the chance of the last one, given the others. A parent comes before its children.
Guesses = dict[tuple[int, ...], float]

_BINS = 10  # of claimed chances
_PRIOR_TRIALS = 4  # a claim counts as much as this many trials
_DECAY = 0.95  # of a tally, at each trial
_SUREST = 0.98


class Source(Protocol):
    free: bool  # whether a guess costs next to nothing

    def guess(self, steps: list[Step], depths: list[int]) -> list[Guesses]:
        """What may follow each step's one token, up to that many tokens deep. Changes no sequence."""


def likeliest(scores: Array, count: int) -> tuple[Array, Array]:
    """Of each row of logits, the best indices in falling order, and their probabilities."""
    count = min(count, scores.shape[1])
    rows = np.arange(len(scores))[:, None]
    best = np.argpartition(scores, -count, axis=1)[:, -count:]
    best = best[rows, np.argsort(-scores[rows, best], axis=1)]
    weights = np.exp(scores - scores[rows, best[:, :1]])
    return best, weights[rows, best] / weights.sum(axis=1, keepdims=True)


@dataclass
class _Tally:
    excess: float = 0.0  # hits, over what was claimed
    trials: float = 0.0


class Record:
    """One source's recent hits in one answer, by the chance that it claimed. A guess need not be verified to count."""

    def __init__(self) -> None:
        self._tallies: defaultdict[int, _Tally] = defaultdict(_Tally)
        self._last: tuple[int, Guesses] = (0, {})  # where the last guesses were made, and they

    def chances(self, guesses: Guesses, tokens: Sequence[int]) -> Guesses:
        """The chance that each whole path follows `tokens`, which also show how the last guesses fared."""
        self._score_last(tokens)
        self._last = (len(tokens), guesses)
        result: Guesses = {}
        for path, claim in guesses.items():
            tally = self._tallies[int(claim * _BINS)]
            believed = claim + tally.excess / (tally.trials + _PRIOR_TRIALS)
            result[path] = result.get(path[:-1], 1) * min(max(believed, 0), _SUREST)
        return result

    def _score_last(self, tokens: Sequence[int]) -> None:
        at, guesses = self._last
        truth = tuple(tokens[at : at + len(guesses)])
        for path, claim in guesses.items():
            if len(path) <= len(truth) and path[:-1] == truth[: len(path) - 1]:
                hit = path[-1] == truth[len(path) - 1]
                tally = self._tallies[int(claim * _BINS)]
                tally.excess = tally.excess * _DECAY + hit - claim
                tally.trials = tally.trials * _DECAY + 1
