"""Who runs next. Integers only: no tensor and no clock."""

from collections.abc import Sequence

from everlite._tasks.text import CHUNK, TextTask

SHARED_CHUNK = 32  # most rows in a prefill step while answers are being written: it bounds the gap between their tokens
_PRIORITY_FACTOR = 4.0  # each level makes a wait count this many times as much


def _slots_used(task: TextTask) -> int:
    return min(task.sequence.progress.length, task.sequence.rule.context)


def batches(decoding: Sequence[TextTask], most_padding: float) -> list[list[TextTask]]:
    """Tasks that should share a step: of one priority, and of about one length, since all pad to the longest."""
    groups: list[list[TextTask]] = []
    longest = 0
    padding = 0
    for task in sorted(decoding, key=lambda task: (task.priority, _slots_used(task)), reverse=True):
        padding += longest - _slots_used(task)
        if not groups or groups[-1][0].priority != task.priority or padding > most_padding:
            groups.append([])
            longest = _slots_used(task)
            padding = 0
        groups[-1].append(task)
    return groups


class Policy:
    """Decode batches and prefill take turns, and the longest wait goes next."""

    def __init__(self, most_padding: float) -> None:
        self._most_padding = most_padding
        self._tick = 0
        self._last_prefill = 0

    def _claim(self, task: TextTask, since: int = 0) -> float:
        return (self._tick - max(task.served_at, since)) * _PRIORITY_FACTOR**task.priority

    def next_step(self, active: Sequence[TextTask]) -> tuple[Sequence[TextTask], int]:
        """The tasks of the next step, and the most rows that each may bring."""
        self._tick += 1
        decoding = [task for task in active if task.rows_ready == 1]
        groups = batches(decoding, self._most_padding)
        claims = [max(map(self._claim, group)) for group in groups]
        prefill = max((task for task in active if task not in decoding), key=self._claim, default=None)
        # All prompts share one turn, so however many there are, an answer waits for one chunk at most.
        if prefill and self._claim(prefill, self._last_prefill) > max(claims, default=0):
            chosen = [prefill]
            rows = min(prefill.rows_ready, SHARED_CHUNK if groups else CHUNK)
            self._last_prefill = self._tick
        else:
            chosen = groups[claims.index(max(claims))]
            rows = 1
        for task in chosen:
            task.served_at = self._tick
        return chosen, rows
