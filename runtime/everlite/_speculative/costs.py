"""What a wider step, or a source's guess, costs on this machine. The unit is a plain step of as many sequences."""

from collections.abc import Callable
from time import perf_counter as clock
from typing import TypeVar

T = TypeVar("T")

GUESS = 0  # in place of a number of rows, stands for a source's guess

# These two are assumed until measured, as shares of a plain step of one sequence.
_ROW_COST = 0.15
_GUESS_COST = 0.15
# A size that has not run lately starts with a change of shape, which takes most of a step. A run of drafts shares that.
_COLD_COST = 0.5
_WARM_STEPS = 8
_EMA_ALPHA = 0.2
_WIDEST_SWING = 1.25  # a sample counts as at most this many times the estimate
_FRESH_STEPS = 12  # for so long, a plain step's time can be compared with another's
_STALE_STEPS = 96


def assumed(batch_size: int, rows: int) -> float:
    if rows == GUESS:
        return _GUESS_COST
    return (1 + _ROW_COST * (batch_size * rows - 1)) / (1 + _ROW_COST * (batch_size - 1))


def _nudged(estimate: float, sample: float) -> float:
    """A step that met a change of shape, or a busy machine, must not count for much."""
    return estimate + _EMA_ALPHA * (min(sample, estimate * _WIDEST_SWING) - estimate)


class Costs:
    """Times drift with the context and the machine's load, so only the ratios of steps close together are kept."""

    def __init__(self) -> None:
        self._ratios: dict[tuple[int, int], float] = {}  # by batch size and rows
        self._plain_seconds = 0.0
        self._plain_batch_size = 0
        self._plain_age = 0  # steps and guesses since
        self._first_of_run = False
        self._steps = 0
        self._warm_until: dict[tuple[int, int], int] = {}

    @property
    def stale(self) -> bool:
        """Whether to time a plain step. It takes two, since the first may meet a change of shape."""
        return self._plain_age > _STALE_STEPS or self._first_of_run

    def measured(self, batch_size: int, rows: int) -> float:
        return self._ratios.get((batch_size, rows)) or assumed(batch_size, rows)

    def expected(self, batch_size: int, rows: int) -> float:
        cold = rows > 1 and self._steps >= self._warm_until.get((batch_size, rows), 0)
        return self.measured(batch_size, rows) + _COLD_COST * cold

    def timed(self, batch_size: int, rows: int, work: Callable[[], T]) -> T:
        start = clock()
        result = work()
        self._note(batch_size, rows, clock() - start)
        return result

    def _note(self, batch_size: int, rows: int, seconds: float) -> None:
        if rows != GUESS:
            self._steps += 1
        self._warm_until[batch_size, rows] = self._steps + _WARM_STEPS
        fresh = batch_size == self._plain_batch_size and self._plain_age < _FRESH_STEPS
        self._plain_age += 1
        self._first_of_run = rows == 1 and not fresh
        if rows == 1:
            if fresh:
                seconds = min(_nudged(self._plain_seconds, seconds), seconds * _WIDEST_SWING)
            self._plain_seconds = seconds
            self._plain_batch_size = batch_size
            self._plain_age = 0
        elif fresh and self._plain_seconds:
            ratio = _nudged(self.measured(batch_size, rows), seconds / self._plain_seconds)
            if rows != GUESS:
                ratio = min(max(ratio, 1), rows)
            self._ratios[batch_size, rows] = ratio
