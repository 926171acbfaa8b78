"""The handle through which a sequence uses whatever its backend stores for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from everlite._state.eviction import Rule
from everlite.common.arrays import Array
from everlite.format.states import Progress

REWIND_ROWS = (
    64  # a state keeps what it needs to go back this far exactly, even across evictions; a recurrent one, half
)


class State(ABC):
    """What a model remembers of the tokens that it has read.

    Uncommitted writes are invisible: wherever a call is interrupted, the state is exact for the `progress` that it
    then reports. Only the holder of the scheduler's lock may change it.
    """

    rule: Rule

    @property
    @abstractmethod
    def progress(self) -> Progress: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def bytes_for(self, length: int) -> int:
        """The memory that it needs for that many tokens."""

    @abstractmethod
    def overwrites(self, length: int) -> bool:
        """Whether it must overwrite some tokens to read that many."""

    @abstractmethod
    def evict(self, dropped: int) -> None:
        """Raises the total of dropped tokens to `dropped`."""

    @abstractmethod
    def commit(self, count: int, rows: Any) -> None:
        """Counts `count` more tokens as read. `rows` is what the backend returned for them."""

    @abstractmethod
    def can_truncate(self, length: int) -> bool:
        """Whether it can go back to `length` tokens read, and equal a state that never read more."""

    @abstractmethod
    def survives(self, length: int, dropped: int, rows: int) -> bool:
        """Whether it still could, after an eviction to `dropped` and so many more rows."""

    @abstractmethod
    def truncate(self, length: int) -> None:
        """Only to a length for which `can_truncate` holds."""

    @abstractmethod
    def fork(self, length: int) -> "State":
        """A truncated copy that shares no memory. It leaves this state untouched."""

    @abstractmethod
    def export(self) -> dict[str, Array]:
        """Views of its arrays, by name. With the rule and the progress, they are all of it."""

    @abstractmethod
    def load(self, progress: Progress, arrays: Mapping[str, Array]) -> None:
        """Fills an empty state with what `export` gave. Raises ValueError if that does not fit."""

    def compact(self) -> None:  # noqa: B027 (most states have nothing to do)
        """Stops sharing buffers with a batch, which an idle state must not keep alive."""

    def check(self) -> None:
        """Asserts its invariants."""
        progress = self.progress
        assert progress.is_ordered
        assert progress.held <= self.rule.context
        assert progress.restorable <= REWIND_ROWS
        assert self.can_truncate(progress.length)


NewState = Callable[[Rule], State]


def fill(targets: Mapping[str, Array], arrays: Mapping[str, Array]) -> None:
    """Copies arrays into views of the same names."""
    for name, target in targets.items():
        source = arrays.get(name)
        if source is None or source.shape != target.shape or source.dtype != target.dtype:
            raise ValueError(f"{name} is missing or misshapen")
        target[...] = source
