"""The one interface between tasks and whatever runs a text model's graphs."""

import math
import sys
from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass
from typing import Any

from everlite._native.selection import EVERYTHING, Selection
from everlite._state.eviction import Rule
from everlite._state.sequence import Sequence
from everlite._state.state import State
from everlite.common.arrays import Array


@dataclass(frozen=True)
class Capabilities:
    """Tasks and the planner of drafts keep within these."""

    batch_rows: tuple[int, ...]  # the numbers of rows that each of several sequences can bring to one step
    tree_masks: bool  # whether a step's rows can be a tree of drafts
    hidden_states: bool  # whether an outcome has them
    logits_of_all_rows: bool  # if not, a row that needs logits must be alone in its step
    most_padding: float = math.inf  # slots; a batch that pads more than this costs more than a second step
    most_rows: int = sys.maxsize  # of one sequence in a step
    draft_rows: tuple[int, ...] | None = None  # the numbers of rows that a lone draft should have, if not any


@dataclass(frozen=True)
class Step:
    """Rows that a sequence is about to read. Planning and running one changes nothing; committing it does."""

    sequence: Sequence
    tokens: abc.Sequence[int]
    outputs: int  # how many of the last rows get logits
    parents: tuple[int, ...] = ()  # a draft: for each row after the first, the row that it would follow
    padded: int = 0  # rows to run, if that is more than it has
    observed: bool = False  # whether its hidden states are wanted, even with no logits

    @property
    def room(self) -> int:
        """How many more tokens could follow the first row before the next eviction."""
        return self.sequence.rule.context - self.sequence.progress.held - 1


@dataclass(frozen=True)
class Outcome:
    """What a step gave for one sequence. The arrays are the backend's own, good until its next run."""

    logits: Array  # [step.outputs, vocabulary]
    rows: list[Any]  # for `State.commit`; each has the step's rows on its third axis
    hidden: Array  # [rows, width]
    captures: Array  # [rows, captures * width]

    def only(self, row: int) -> "Outcome":
        """For a step in which every row has logits."""
        at = slice(row, row + 1)
        return Outcome(self.logits[at], [rows[:, :, at] for rows in self.rows], self.hidden[at], self.captures[at])


class Backend(ABC):
    """Owns the storage of states, and runs steps. Only the holder of the scheduler's lock may use it."""

    capabilities: Capabilities
    selection: Selection = EVERYTHING
    adapter: str | None = None  # the GPU that runs it, with its precision

    @abstractmethod
    def new_state(self, rule: Rule) -> State: ...

    @abstractmethod
    def make_room(self, sequence: Sequence) -> int:
        """Readies an evicted or rewound state for its next row, with one graph call at most.

        Returns the rows that it read again, and must be called until that is 0.
        """

    def most_rows(self, sequence: Sequence, wanted: int, limit: int) -> int:
        """How many of `wanted` rows its next step should take. `limit` is the scheduler's, for fairness."""
        return min(wanted, limit, self.capabilities.most_rows)

    @abstractmethod
    def run(self, steps: list[Step]) -> list[Outcome]:
        """Commits nothing: whatever it writes stays invisible until `State.commit`."""

    def draft(self, steps: list[Step]) -> list[dict[str, Array]]:
        """A DFlash drafter's outputs for a block after each step's first token. They are good until its next run."""
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """May be repeated."""
