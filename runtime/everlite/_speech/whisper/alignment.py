"""When each token was said, from cross-attention: the best monotonic path through the alignment heads' weights."""

from collections.abc import Iterable

import numpy as np

from everlite.common.arrays import Array

_MEDIAN_FRAMES = 7
# A sorting network, less the comparisons that cannot move the middle one of seven.
_COMPARISONS = (0, 5), (0, 3), (1, 6), (2, 4), (0, 1), (3, 5), (2, 6), (2, 3), (3, 6), (4, 5), (1, 4), (1, 3), (3, 4)


def median_filter(x: Array) -> Array:
    """Along each row. It is many times as fast as np.median."""
    padded = np.pad(x, [(0, 0), (_MEDIAN_FRAMES // 2,) * 2], "reflect")
    taps = [padded[:, at : at + x.shape[1]] for at in range(_MEDIAN_FRAMES)]
    for low, high in _COMPARISONS:
        lesser = np.minimum(taps[low], taps[high])
        taps[high] = np.maximum(taps[low], taps[high])
        taps[low] = lesser
    return taps[_MEDIAN_FRAMES // 2]


def best_path(scores: Array) -> list[int]:
    """Dynamic time warping over [tokens, frames]: the frame at which the path of most score enters each row."""
    frames = np.arange(scores.shape[1])
    entries = []  # for each row and frame: where the best path to there entered the row, and whether diagonally
    above = np.full(len(frames) + 1, -np.inf)  # the best totals of the row above, from one frame earlier
    above[0] = 0
    for row in scores.astype(np.float64):
        sums = np.cumsum(row)
        gains = np.maximum(above[:-1], above[1:]) - (sums - row)
        best = np.maximum.accumulate(gains)
        entries.append((np.maximum.accumulate(np.where(gains == best, frames, 0)), above[:-1] > above[1:]))
        above = np.concatenate([[-np.inf], best + sums])
    starts = []
    frame = len(frames) - 1
    for entered, is_diagonal in reversed(entries):
        starts.append(int(entered[frame]))
        frame = starts[-1] - int(is_diagonal[starts[-1]])
    return starts[::-1]


def token_starts(heads: Iterable[Array], first_row: int) -> list[int]:
    """heads: weights [rows, frames]. Gives a frame for the token that each row from `first_row` on predicts."""

    def standardised(weights: Array) -> Array:
        centred = weights - weights.mean(axis=0)
        deviations = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(centred))
        return np.asarray(centred[first_row:] / np.maximum(deviations, 1e-30))

    return best_path(np.asarray(sum(median_filter(standardised(weights)) for weights in heads)))
