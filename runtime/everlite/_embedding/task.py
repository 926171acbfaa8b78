"""Embedding a list of texts, as a task for the scheduler."""

import itertools
from collections.abc import Sequence

import numpy as np

from everlite._embedding.backend import EmbeddingBackend
from everlite._embedding.batching import batches_by_length
from everlite._embedding.texts import Text
from everlite._engine.task import Task
from everlite.common.arrays import Array

_turns = itertools.count()


class EmbeddingTask(Task[list[Text], Array]):
    def __init__(self, texts: Sequence[Text], width: int, step_rows: int) -> None:
        super().__init__()
        self.vectors = np.zeros((len(texts), width), np.float32)
        self.turn = next(_turns)  # the lowest has waited longest
        self._texts = texts
        self._batches = batches_by_length([len(text.ids) for text in texts], step_rows)
        self._done = 0  # batches

    @property
    def finished(self) -> bool:
        return self._done == len(self._batches)

    @property
    def next_rows(self) -> int:
        return sum(len(self._texts[index].ids) for index in self._batches[self._done])

    def plan(self, most_rows: int) -> list[Text]:
        return [self._texts[index] for index in self._batches[self._done]]

    def accept(self, output: Array) -> int:
        rows = self.next_rows
        self.vectors[self._batches[self._done]] = output
        self.turn = next(_turns)
        self._done += 1
        return rows


class EmbeddingRunner:
    """Tasks take turns, and those with few rows share a step."""

    def __init__(self, backend: EmbeddingBackend) -> None:
        self._backend = backend

    def admit(self, tasks: Sequence[EmbeddingTask]) -> list[EmbeddingTask]:
        """All, since none has any state."""
        return list(tasks)

    def choose(self, active: Sequence[EmbeddingTask]) -> tuple[Sequence[EmbeddingTask], int]:
        first, *others = sorted(active, key=lambda task: task.turn)
        chosen = [first]
        room = self._backend.step_rows - first.next_rows
        for task in others:
            if task.next_rows <= room:
                chosen.append(task)
                room -= task.next_rows
        return chosen, self._backend.step_rows

    def run(self, tasks: Sequence[EmbeddingTask], work: Sequence[list[Text]]) -> list[Array]:
        vectors = self._backend.run([text for texts in work for text in texts])
        return np.split(vectors, np.cumsum([len(texts) for texts in work])[:-1])

    def release(self, task: EmbeddingTask) -> None:
        """It holds nothing for a task."""

    def close(self) -> None:
        self._backend.close()
