"""Who speaks when: a row for each 80 ms, and a column for each speaker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from everlite._speech.chunks import Chunk
from everlite.common.arrays import Array
from everlite.common.errors import Error

MAX_SPEAKERS = 32
_THRESHOLD = 0.5  # a speaker is active above this probability


def checked_rows(activity: object) -> Array:
    """bool [frames, speakers]."""
    try:
        values = np.asarray(activity)
    except (ValueError, TypeError):
        values = np.asarray(None)
    if values.ndim != 2 or values.dtype.kind not in "biuf" or values.shape[1] not in range(1, MAX_SPEAKERS + 1):
        raise Error(f"activity must be numbers of shape [frames of 80 ms, speakers], with 1 to {MAX_SPEAKERS} speakers")
    if not ((values >= 0) & (values <= 1)).all():
        raise Error("activity must hold probabilities from 0 to 1")
    return np.asarray(values > _THRESHOLD)


@dataclass(frozen=True)
class Activity:
    names: tuple[str, ...]
    rows: Array  # bool [frames, speakers]
    start: int = 0  # the frame of the first row
    complete: bool = False  # whether silence follows the rows, and not more of them

    @classmethod
    def named(cls, names: Sequence[str]) -> "Activity":
        if len(set(names)) < len(names):
            raise Error("each speaker needs a name of their own")
        return cls(tuple(names), checked_rows(np.zeros((0, len(names)))))

    @classmethod
    def numbered(cls, rows: Array, complete: bool) -> "Activity":
        names = tuple(f"speaker_{index}" for index in range(rows.shape[1]))
        return cls(names, rows, complete=complete)

    @property
    def end(self) -> int:
        """The frame after the last row."""
        return self.start + len(self.rows)

    def extended(self, rows: Array) -> "Activity":
        if rows.shape[1] != len(self.names):
            raise Error(f"activity has {rows.shape[1]} speakers, and this stream has {len(self.names)}")
        return replace(self, rows=np.concatenate([self.rows, rows]))

    def since(self, frame: int) -> "Activity":
        dropped = min(frame, self.end) - self.start
        return replace(self, rows=self.rows[dropped:], start=self.start + dropped)

    def split(self, chunk: Chunk) -> dict[str | None, Chunk]:
        """What each speaker hears. One runs if active in this chunk or the one before, so its last word comes out."""
        before = min(chunk.first, chunk.size)
        known = self.since(chunk.first - before).rows[: before + chunk.size]
        recent = np.zeros((before + chunk.size, len(self.names)), bool)
        recent[: len(known)] = known
        speakers = np.flatnonzero(recent.any(axis=0))
        return {self.names[speaker]: chunk.of_speaker(recent[before:, speaker]) for speaker in speakers}
