"""Who runs next. Integers only: no tensor and no clock."""

from collections.abc import Sequence

from everlite._engine.jobs import AnyJob

CHUNK = 128  # most rows in a prefill step
SHARED_CHUNK = 32  # the same, while answers are being written: it bounds the gap between their tokens


def batches(decoding: Sequence[AnyJob], most_padding: int) -> list[list[AnyJob]]:
    """Jobs that should share a step: of one priority, and of about one length, since all pad to the longest."""
    groups: list[list[AnyJob]] = []
    longest = padding = 0
    for job in sorted(decoding, key=lambda job: (job.priority, job.cache.slots_used), reverse=True):
        padding += longest - job.cache.slots_used
        if not groups or groups[-1][0].priority != job.priority or padding > most_padding:
            groups.append([])
            longest, padding = job.cache.slots_used, 0
        groups[-1].append(job)
    return groups


class Policy:
    """Decode batches and prefill take turns. The longest wait goes next, and a level of priority counts fourfold."""

    def __init__(self, most_padding: int) -> None:
        self.most_padding = most_padding  # slots; padding beyond this costs more than a second pass over the weights
        self._tick = self._last_prefill = 0

    def _claim(self, job: AnyJob, since: int = 0) -> float:
        return (self._tick - max(job.served_at, since)) * 4.0**job.priority

    def next_step(self, active: Sequence[AnyJob]) -> tuple[Sequence[AnyJob], int]:
        """The jobs of the next step, and the most rows that each may bring."""
        self._tick += 1
        groups = batches([job for job in active if job.rows_ready == 1], self.most_padding)
        claims = [max(map(self._claim, group)) for group in groups]
        prefill = max((job for job in active if job.rows_ready > 1), key=self._claim, default=None)
        # All prompts share one turn, so however many there are, an answer waits for one chunk at most.
        if prefill and self._claim(prefill, self._last_prefill) > max(claims, default=0):
            chosen, rows = [prefill], min(prefill.rows_ready, SHARED_CHUNK if groups else CHUNK)
            self._last_prefill = self._tick
        else:
            chosen, rows = groups[claims.index(max(claims))], 1
        for job in chosen:
            job.served_at = self._tick
        return chosen, rows
