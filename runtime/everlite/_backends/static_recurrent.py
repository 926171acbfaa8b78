"""The recurrent state of a static graph. The graph returns only the state after a whole step, so the way back is to
keep some of those as checkpoints, and to read the tokens after one again."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from everlite._backends.static_inputs import port_tensor
from everlite._state.state import fill
from everlite.common.arrays import Array
from everlite.format.states import Progress
from everlite.format.static import Port

_SPACING = 32  # rows between checkpoints, unless a chunk is longer
_MOST_CHECKPOINTS = 4  # with the present state
COPIES = _MOST_CHECKPOINTS + 1  # a step writes into one more


@dataclass(frozen=True)
class Checkpoint:
    copy: int  # its index among the `Copies`
    dropped: int  # tokens, by then
    filled: int  # slots


class Copies:
    """A session's buffers for the state. Their pages cost nothing until they are written."""

    def __init__(self, ports: Sequence[Port]) -> None:
        self._ports = ports
        self.tensors = [[port_tensor(port) for port in ports] for _ in range(COPIES)]

    def arrays(self, copy: int, prefix: str = "") -> dict[str, Array]:
        pairs = zip(self._ports, self.tensors[copy], strict=True)
        return {prefix + port.name: tensors.stack[0] for port, tensors in pairs}


@dataclass(frozen=True)
class Checkpoints:
    """Oldest first, and the last is the present state. With none, that is zeros."""

    kept: tuple[Checkpoint, ...] = ()

    @property
    def filled(self) -> int:
        return self.kept[-1].filled if self.kept else 0

    @property
    def spare(self) -> int:
        """The copy that the next step writes."""
        return min(set(range(COPIES)) - {checkpoint.copy for checkpoint in self.kept})

    def source(self, copies: Copies) -> int:
        """The copy that the next step reads."""
        if self.kept:
            return self.kept[-1].copy
        for array in copies.arrays(COPIES - 1).values():
            array[...] = 0
        return COPIES - 1

    def advanced(self, dropped: int, filled: int) -> "Checkpoints":
        """After a step. The first state after an eviction stays, since tokens are never read again across one."""
        kept = list(self.kept)
        if len(kept) > 1 and kept[-2].dropped == dropped and filled - kept[-2].filled <= _SPACING:
            kept.pop()
        kept.append(Checkpoint(self.spare, dropped, filled))
        return Checkpoints(tuple(kept[-_MOST_CHECKPOINTS:]))

    def shifted(self, count: int) -> "Checkpoints":
        """After an eviction that moved the slots down. The state runs on untouched."""
        *earlier, present = self.kept
        present = dataclasses.replace(present, dropped=present.dropped + count, filled=present.filled - count)
        return Checkpoints((*earlier, present))

    def at(self, then: Progress) -> "Checkpoints":
        """Those that it had at an earlier progress. None, if that cannot be reached from any without an eviction."""
        kept = tuple(each for each in self.kept if (each.dropped, each.filled) <= (then.dropped, then.held))
        if not kept or kept[-1].dropped != then.dropped:
            return Checkpoints()
        return Checkpoints(kept)

    def export(self, copies: Copies) -> dict[str, Array]:
        places = [(checkpoint.dropped, checkpoint.filled) for checkpoint in self.kept]
        arrays = {"checkpoints": np.array([len(places), *np.ravel(places)], np.int64)}
        for index, checkpoint in enumerate(self.kept):
            arrays |= copies.arrays(checkpoint.copy, f"checkpoint_{index}_")
        return arrays

    @classmethod
    def loaded(cls, copies: Copies, arrays: Mapping[str, Array]) -> "Checkpoints":
        """Raises ValueError if they do not fit."""
        listed = arrays.get("checkpoints", np.empty(0))
        count = min(listed.size // 2, _MOST_CHECKPOINTS)
        numbers = np.empty(1 + 2 * count, np.int64)
        fill({"checkpoints": numbers}, arrays)
        places = numbers[1:].reshape(count, 2).tolist()
        if numbers[0] != count or numbers.min() < 0 or places != sorted(places):
            raise ValueError("its checkpoints are out of order")
        for index in range(count):
            fill(copies.arrays(index, f"checkpoint_{index}_"), arrays)
        return cls(tuple(Checkpoint(index, *place) for index, place in enumerate(places)))
