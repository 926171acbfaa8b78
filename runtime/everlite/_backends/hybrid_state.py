"""The state of a model that has recurrent layers beside its attention."""

# LoggedState is a mixin, so its super() is a later base, and not the abstract one.
# mypy: disable-error-code="safe-super"

from collections.abc import Mapping, Sequence

import numpy as np

from everlite._backends.host_state import HostState, Rotations
from everlite._backends.ring_state import RingState
from everlite._native import kernels
from everlite._state.eviction import Rule
from everlite._state.recurrent import KEPT_ROWS, LOG_ROWS, RecurrentLog, bytes_of
from everlite.common.arrays import Array
from everlite.format.recurrence import Recurrence
from everlite.format.states import KVSpec, Progress


class LoggedState(RingState):
    """Eviction leaves the recurrent part untouched. The log always covers the progress, and may hold rows past it.

    It comes before the class that keeps the keys and values, among a state's bases.
    """

    def _begin_log(self, recurrence: Recurrence, table: kernels.StepTable | None) -> None:
        self._recurrence = recurrence
        self._table = table
        self._log: RecurrentLog | None = None  # made at first use

    @property
    def log(self) -> RecurrentLog:
        self._log = self._log or RecurrentLog(self._recurrence)
        return self._log

    @property
    def _start(self) -> int:
        return self._log.start if self._log else 0

    @property
    def nbytes(self) -> int:
        return super().nbytes + (self._log.nbytes if self._log else 0)

    def bytes_for(self, length: int) -> int:
        return super().bytes_for(length) + bytes_of(self._recurrence)

    def overwrites(self, length: int) -> bool:
        return length >= LOG_ROWS or super().overwrites(length)

    def _fold(self, start: int, capacity: int) -> None:
        self._log = self.log.folded(start, self._progress.length, capacity, self._table)

    def settle(self) -> None:
        super().settle()
        length = self._progress.length
        if length - self._start >= LOG_ROWS:
            self._fold(length - KEPT_ROWS, LOG_ROWS)

    def commit(self, count: int, rows: Sequence[Array]) -> None:
        """rows: those of the KV states, and then those of the logs."""
        length = self._progress.length
        stop = length + count
        if stop > self._start + self.log.capacity:
            start = min(length, stop - KEPT_ROWS)
            self._fold(start, max(LOG_ROWS, stop - start))
        self.log.write(length, rows[len(self._specs) :])
        super().commit(count, rows[: len(self._specs)])

    def can_truncate(self, length: int) -> bool:
        return length >= self._start and super().can_truncate(length)

    def survives(self, length: int, dropped: int, rows: int) -> bool:
        """No fold counts as survived. A snapshot then has the rows before it too, which a template may take back."""
        folds = self._progress.length + rows - self._start >= LOG_ROWS
        return not folds and super().survives(length, dropped, rows)

    def _log_arrays(self, progress: Progress) -> dict[str, Array]:
        return self.log.export(progress.length) if progress.length else {}

    def load_log(self, length: int, arrays: Mapping[str, Array]) -> None:
        if length:
            self._log = RecurrentLog.loaded(self._recurrence, length, arrays)

    def load(self, progress: Progress, arrays: Mapping[str, Array]) -> None:
        self.load_log(progress.length, arrays)
        super().load(progress, arrays)

    def check(self) -> None:
        super().check()
        log = self.log
        assert log.start <= self._progress.length <= log.start + log.capacity
        assert all(np.isfinite(array).all() for array in log.export(self._progress.length).values())


class HybridState(LoggedState, HostState):
    def __init__(
        self,
        specs: Sequence[KVSpec],
        rotations: Sequence[Rotations],
        rule: Rule,
        table: kernels.StepTable | None,
        recurrence: Recurrence,
    ) -> None:
        HostState.__init__(self, specs, rotations, rule, table)
        self._begin_log(recurrence, table)

    def _empty(self) -> "HybridState":
        return HybridState(self._specs, self._rotations, self.rule, self._table, self._recurrence)

    def _arrays(self, progress: Progress) -> dict[str, Array]:
        return super()._arrays(progress) | self._log_arrays(progress)
