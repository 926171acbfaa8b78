"""The task that reads given tokens, and may keep their logits."""

from everlite._backends.backend import Backend, Outcome, Step
from everlite._state.sequence import Sequence
from everlite._tasks.text import TextTask
from everlite.common.arrays import Array


class Scoring(TextTask):
    """Reads the tokens from `start` on, all or none, and copies the logits of the last `len(out)` into `out`."""

    def __init__(self, backend: Backend, sequence: Sequence, start: int, out: Array) -> None:
        self._length = len(sequence.tokens)
        super().__init__(backend, sequence, self._length - len(out), self._length)
        self._start = start
        self._out = out
        self._finished = sequence.progress.length == self._length

    @property
    def finished(self) -> bool:
        return self._finished

    @property
    def length(self) -> int:
        return self._length

    @property
    def settled_length(self) -> int:
        return self._length if self._finished else self._start

    def accept(self, output: tuple[Step, Outcome]) -> int:
        step, outcome = output
        stop = self.sequence.progress.length + len(step.tokens)
        if step.outputs:
            end = stop - self.outputs_from
            self._out[end - step.outputs : end] = outcome.logits
        self._commit(len(step.tokens), outcome)
        self._finished = stop == self._length
        return len(step.tokens)
