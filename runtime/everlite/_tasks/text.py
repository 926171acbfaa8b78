"""What generating, scoring and drafting share: a sequence with unread tokens, and something to do with their logits."""

from abc import abstractmethod
from collections.abc import Callable

from everlite._backends.backend import Backend, Outcome, Step
from everlite._engine.task import Task
from everlite._speculative.planner import ROWS, Drafting
from everlite._state.prefix_cache import SharedPrefix
from everlite._state.sequence import Sequence
from everlite.common.arrays import Array

CHUNK = 128  # most rows in a prefill step

Observer = Callable[[int, Array, Array], None]  # hears a position, and the captures and hidden states from there on


class TextTask(Task[Step, tuple[Step, Outcome]]):
    """A task's own record is the commit point. Its sequence may run ahead of that, and `make_room` takes it back."""

    def __init__(
        self, backend: Backend, sequence: Sequence, outputs_from: int, final_length: int | None, priority: int = 0
    ) -> None:
        super().__init__(priority)
        self.sequence = sequence
        self.outputs_from = outputs_from  # index of the first token whose logits it wants
        self.final_length = final_length  # the most tokens that the sequence can reach, if there is a limit
        self.drafting: Drafting | None = None
        self.observer: Observer | None = None
        self.shared_prompt: int | None = None  # the prompt's length, if other requests may build on the sequence
        self.shared_prefix: SharedPrefix | None = None
        self.served_at = 0  # the policy's clock
        self._backend = backend

    @property
    @abstractmethod
    def length(self) -> int:
        """Tokens on record. Until the task has finished, the last of them is unread."""

    @property
    @abstractmethod
    def settled_length(self) -> int:
        """How many tokens its session keeps if it ends now: none that the owner has not received."""

    @property
    def rows_ready(self) -> int:
        """How many rows could go into its next step."""
        return max(1, self.length - self.sequence.progress.length)

    def stop(self) -> None:
        """After this, `settled_length` cannot change. Call it between steps."""
        self.cancelled = True

    def make_room(self) -> int:
        sequence = self.sequence
        length = self.length
        if len(sequence.tokens) > length:
            sequence.truncate(length)
        sequence.unread_from(length - 1)
        if self.shared_prefix:
            self.shared_prefix.offer(sequence)
        unread = length - sequence.state.progress.length
        sequence.evict(rows=min(unread + ROWS[-1], CHUNK))
        return self._backend.make_room(sequence)

    def plan(self, most_rows: int) -> Step:
        """The next rows, which never cross an eviction."""
        sequence = self.sequence
        progress = sequence.progress
        start = progress.length
        stop = min(self.length, sequence.rule.context + progress.dropped)
        if not self._backend.capabilities.logits_of_all_rows:
            stop = min(stop, max(start + 1, self.outputs_from))
        stop = start + self._backend.most_rows(sequence, stop - start, most_rows)
        outputs = max(0, stop - max(start, self.outputs_from))
        return Step(sequence, sequence.tokens[start:stop], outputs, observed=bool(self.observer))

    def _commit(self, count: int, outcome: Outcome) -> None:
        state = self.sequence.state
        if self.observer:
            self.observer(state.progress.length, outcome.captures, outcome.hidden)
        state.commit(count, outcome.rows)
