"""Drafts with DFlash: one pass over a block of masks gives logits for each of the next few tokens."""

import heapq

import numpy as np

from everlite._backends.backend import Backend, Step
from everlite._speculative.guesses import Guesses, likeliest
from everlite.common.arrays import Array
from everlite.format.bundle import Bundle
from everlite.format.manifest import DRAFT_TOKENS, PREDECESSORS, SUCCESSORS, Manifest
from everlite.format.tables import Table

_BRANCHES = 3  # candidates at each depth
_MOST_NODES = 15
_FAINTEST = 0.04  # a side branch with less chance than this is left out


def _tree(ids: list[list[int]], chances: list[list[float]]) -> Guesses:
    """The likeliest paths through independent choices at each depth, best first (DDTree)."""
    guesses: Guesses = {}
    frontier: list[tuple[float, tuple[int, ...], float]] = [(-1.0, (), 1.0)]
    while frontier and len(guesses) < _MOST_NODES:
        score, path, last = heapq.heappop(frontier)
        if path:
            guesses[path] = last
        if len(path) < len(ids):
            for rank, (token, chance) in enumerate(zip(ids[len(path)], chances[len(path)], strict=True)):
                if not rank or -score * chance > _FAINTEST:
                    heapq.heappush(frontier, (score * chance, (*path, token), chance))
    return guesses


class DFlash:
    free = False

    def __init__(self, backend: Backend, bundle: Bundle[Manifest]) -> None:
        drafter = bundle.manifest.drafter
        assert drafter
        vocabulary = bundle.manifest.vocabulary
        self._backend = backend
        self._top_k = drafter.selector_top_k
        self._ids = np.arange(vocabulary)
        if drafter.vocabulary < vocabulary:
            self._ids = Table(bundle.open(DRAFT_TOKENS), (drafter.vocabulary,), "i")[:].clip(0, vocabulary - 1)
        self._codebooks = []
        if drafter.selector_rank:
            shape = vocabulary, drafter.selector_rank
            self._codebooks = [Table(bundle.open(name), shape, "f") for name in (PREDECESSORS, SUCCESSORS)]

    def close(self) -> None:
        for table in self._codebooks:
            table.close()

    def guess(self, steps: list[Step], depths: list[int]) -> list[Guesses]:
        results: list[Guesses] = []
        for step, depth, outputs in zip(steps, depths, self._backend.draft(steps), strict=True):
            logits = outputs["logits"][1 : depth + 1]  # a row predicts its own position, and row 0 is known
            if not depth or not np.isfinite(logits.sum()):
                results.append({})
            elif self._codebooks:
                results.append(self._selected(step.tokens[0], logits, outputs["queries"][1:]))
            else:
                best, chances = likeliest(logits, _BRANCHES)
                results.append(_tree(self._ids[best].tolist(), chances.tolist()))
        return results

    def _selected(self, previous: int, logits: Array, queries: Array) -> Guesses:
        """DFlash 2 scores each row's best candidates again, knowing the token chosen before them."""
        predecessors, successors = self._codebooks
        guesses: Guesses = {}
        path: tuple[int, ...] = ()
        for row, candidates, query in zip(logits, likeliest(logits, self._top_k)[0], queries, strict=False):
            ids = self._ids[candidates]
            scores = row[candidates] + successors[ids].astype(np.float32) @ (predecessors[previous] * query)
            best, chance = likeliest(scores[None], 1)
            previous = int(ids[best.item()])
            path += (previous,)
            guesses[path] = chance.item()
        return guesses
