"""Picks the next token. The order is transformers': bias, penalties, suppression, temperature, top-k, top-p, min-p."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.manifest import SamplingDefaults

RANGES = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.001, 1000),
    "presence_penalty": (-1000, 1000),
    "frequency_penalty": (-1000, 1000),
}
_BLOCK = 256
_SECOND_PICKS = 1 << 62  # where their random numbers start


@dataclass(frozen=True)
class Sampling(SamplingDefaults):
    """The checkpoint's defaults as a request has changed them, and the rest of what decides a token."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int | None = None
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()  # at the answer's first token only


@dataclass(frozen=True)
class Logprobs:
    """Natural logarithms of the model's own probabilities, before any sampling option."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, best first

    @classmethod
    def of(cls, logits: Array, token: int, count: int) -> "Logprobs":
        """From one row of `Session.logits`, with `count` alternatives."""
        return logprobs(logits, token, count)


def logprobs(logits: Array, token: int, count: int) -> Logprobs:
    values = logits - logits.max()
    values -= np.log(np.exp(values).sum(dtype=np.float64))
    best = []
    if count:
        best = sorted(np.argpartition(values, -count)[-count:].tolist(), key=lambda index: -values[index])
    return Logprobs(token, float(values[token]), {index: float(values[index]) for index in best})


class Sampler:
    """The nth token of an answer takes the nth pair of random numbers, so picking it again gives the same."""

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        if settings.temperature:  # the import of `random` is slow
            self._bits = np.random.PCG64(settings.seed)
            self._first_state = self._bits.state
            self._random = np.random.Generator(self._bits)
        self._biased = np.array(list(settings.logit_bias), np.intp)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)
        penalises = settings.presence_penalty or settings.frequency_penalty or settings.repetition_penalty != 1
        self._adjusts = bool(settings.logit_bias or penalises)
        self._suppressed = np.array(settings.suppress_tokens, np.intp)
        self._suppressed_first = np.array([*settings.suppress_tokens, *settings.begin_suppress_tokens], np.intp)

    def pick(self, logits: Array, recent: Sequence[int], generated: int, again: bool = False) -> int:
        """`recent` are the tokens that penalties look at; the last `generated` of them are this answer's.

        A token that is picked `again`, after its first pick was refused, gets other random numbers.
        """
        settings = self._settings
        scores = self._adjusted(logits, recent, generated) if self._adjusts else logits
        suppressed = self._suppressed if generated else self._suppressed_first
        if len(suppressed):
            scores = scores.copy()  # the logits are the caller's
            scores[suppressed] = -np.inf
        best = int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise Error("no token has a finite score; check logit_bias and suppress_tokens, or export the model again")
        if not settings.temperature:
            return best
        first, second = self._draws(generated + again * _SECOND_PICKS)
        if not settings.top_k:  # a draw from all tokens that passes the filters is a fair one, and spares the sort
            weights = self._unfiltered(scores, best)
            token = _crossing(weights, first, "right")
            if self._passes(weights, weights[token]):
                return token
        return _crossing(self._weights(scores, best), second, "right")

    def _draws(self, generated: int) -> Array:
        self._bits.state = self._first_state
        self._bits.advance(2 * generated)
        return self._random.random(2)

    def _passes(self, weights: Array, own: float) -> bool:
        settings = self._settings
        if own < settings.min_p:
            return False
        return settings.top_p == 1 or (weights * (weights > own)).sum() < settings.top_p * weights.sum()

    def _adjusted(self, logits: Array, recent: Sequence[int], generated: int) -> Array:
        settings = self._settings
        scores = logits.copy()
        seen = np.array(recent, np.intp)
        scores[self._biased] += self._biases
        if settings.repetition_penalty != 1:
            old = scores[seen]
            scores[seen] = np.where(old < 0, old * settings.repetition_penalty, old / settings.repetition_penalty)
        answer = seen[max(0, len(seen) - generated) :]
        scores[answer] -= settings.presence_penalty  # once each, however often an index repeats
        np.subtract.at(scores, answer, np.float32(settings.frequency_penalty))
        return scores

    def _unfiltered(self, scores: Array, best: int) -> Array:
        """The best token has weight 1."""
        with np.errstate(over="ignore"):
            weights: Array = (scores - scores[best]) * np.float32(min(1 / self._settings.temperature, 1e30))
        np.exp(weights, out=weights)
        return weights

    def _weights(self, scores: Array, best: int) -> Array:
        """Zero for the tokens that are filtered out. Each filter is a threshold, so no ids are ever sorted."""
        s = self._settings
        weights = self._unfiltered(scores, best)
        floor = np.finfo(np.float32).tiny
        pool = weights
        if 0 < s.top_k < len(weights):
            pool = np.partition(weights, -s.top_k)[-s.top_k :]
            floor = max(floor, pool[0])
        if s.top_p < 1:
            falling = np.sort(pool)[::-1]
            floor = max(floor, falling[_crossing(falling, s.top_p, "left")])
        weights *= weights >= max(floor, s.min_p)
        return weights


def _crossing(weights: Array, share: float, side: Literal["left", "right"]) -> int:
    """Where the running sum passes that share of the total. Sums of blocks find it, as a whole running sum is slow."""
    totals = np.cumsum(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), dtype=np.float64)
    block = int(np.searchsorted(totals, share * totals[-1], side))
    before = totals[block - 1] if block else 0
    inside = np.cumsum(weights[block * _BLOCK : (block + 1) * _BLOCK], dtype=np.float64)
    # The two sums of a block differ by rounding, so the mark is placed by its share of the block.
    mark = (share * totals[-1] - before) / (totals[block] - before) * inside[-1]
    return block * _BLOCK + int(np.searchsorted(inside, min(mark, np.nextafter(inside[-1], 0)), side))
