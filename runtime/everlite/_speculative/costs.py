"""What a wider step, or a source's guess, costs on this machine. The unit is a plain step of as many sessions."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter as clock

_ROW, _GUESS = 0.15, 0.15  # assumed until measured, as shares of a plain step of one session
# A size that has not run lately starts with a change of shape, which takes most of a step. A run of drafts shares that.
_COLD, _WARM_FOR = 0.5, 8
_RATE, _WIDEST_SWING, _FRESH_FOR, _STALE_AFTER = 0.2, 1.25, 12, 96


def assumed(sessions: int, rows: int) -> float:
    """`rows` 0 stands for a guess."""
    return (1 + _ROW * (sessions * rows - 1)) / (1 + _ROW * (sessions - 1)) if rows else _GUESS


def _nudged(estimate: float, sample: float) -> float:
    """A step that met a change of shape, or a busy machine, must not count for much."""
    return estimate + _RATE * (min(sample, estimate * _WIDEST_SWING) - estimate)


class Costs:
    """Times drift with the context and the machine's load, so only the ratios of steps close together are kept."""

    def __init__(self) -> None:
        self._ratios: dict[tuple[int, int], float] = {}
        self._plain, self._plain_sessions, self._age = 0.0, 0, 0
        self._first_of_run = False
        self._steps = 0
        self._warm_until: dict[tuple[int, int], int] = {}

    @property
    def stale(self) -> bool:
        """Whether to time a plain step. It takes two, since the first may meet a change of shape."""
        return self._age > _STALE_AFTER or self._first_of_run

    def measured(self, sessions: int, rows: int) -> float:
        return self._ratios.get((sessions, rows)) or assumed(sessions, rows)

    def expected(self, sessions: int, rows: int) -> float:
        cold = rows > 1 and self._steps >= self._warm_until.get((sessions, rows), 0)
        return self.measured(sessions, rows) + _COLD * cold

    @contextmanager
    def timing(self, sessions: int, rows: int) -> Iterator[None]:
        start = clock()
        yield
        seconds = clock() - start
        self._steps += rows > 0
        self._warm_until[sessions, rows] = self._steps + _WARM_FOR
        fresh = sessions == self._plain_sessions and self._age < _FRESH_FOR
        self._age, self._first_of_run = self._age + 1, rows == 1 and not fresh
        if rows == 1:
            self._plain = min(_nudged(self._plain, seconds), seconds * _WIDEST_SWING) if fresh else seconds
            self._plain_sessions, self._age = sessions, 0
        elif fresh and self._plain:
            ratio = _nudged(self.measured(sessions, rows), seconds / self._plain)
            self._ratios[sessions, rows] = min(max(ratio, 1), rows) if rows else ratio
