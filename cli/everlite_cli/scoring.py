"""Scores a model's predictions of a text, token by token."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import everlite

_ROWS = 128  # logits held at once
_ERROR_BLOCK = 32  # neighbouring tokens err together, so the error bar comes from the means of blocks


@dataclass
class Scores:
    positions: list[int] = field(default_factory=list)  # of each predicted token, in its piece
    losses: list[float] = field(default_factory=list)
    reference_losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    agreements: list[bool] = field(default_factory=list)
    evictions: int = 0

    def summary(self) -> dict[str, float | None]:
        result: dict[str, float | None] = {"tokens_scored": len(self.losses), "evictions": self.evictions}
        result["perplexity"] = float(np.exp(np.mean(self.losses)))
        if self.divergences:
            result["reference_perplexity"] = float(np.exp(np.mean(self.reference_losses)))
            result["kl"] = float(np.mean(self.divergences))
            result["kl_error"] = _standard_error(self.divergences)
            result["same_top_token"] = float(np.mean(self.agreements))
        return result


def _standard_error(values: Sequence[float]) -> float | None:
    count = len(values) // _ERROR_BLOCK
    if count < 2:
        return None
    means = [block.mean() for block in np.array_split(np.array(values), count)]
    return float(np.std(means, ddof=1)) / math.sqrt(count)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64))
    return logits


def score(
    scores: Scores, models: Sequence[everlite.Model], ids: Sequence[int], skip: int, advance: Callable[[int], object]
) -> None:
    """Reads `ids` from an empty cache, and scores what each predicts but the first `skip`. The reference is second."""
    sessions = [model.session() for model in models]
    for session in sessions:
        session.feed(ids[:skip])
    advance(skip + 1)
    for start in range(skip, len(ids) - 1, _ROWS):
        stop = min(start + _ROWS, len(ids) - 1)
        ours, *others = (_log_softmax(session.logits(ids[start:stop])) for session in sessions)
        targets = np.arange(stop - start), np.array(ids[start + 1 : stop + 1])
        scores.positions += range(start + 1, stop + 1)
        scores.losses += (-ours[targets]).tolist()
        for reference in others:
            scores.reference_losses += (-reference[targets]).tolist()
            scores.divergences += (np.exp(reference) * (reference - ours)).sum(axis=1, dtype=np.float64).tolist()
            scores.agreements += (reference.argmax(axis=1) == ours.argmax(axis=1)).tolist()
        advance(stop - start)
    scores.evictions += sessions[0].evictions
