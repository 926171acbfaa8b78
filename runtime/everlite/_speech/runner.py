"""A speech model's side of the scheduler. The earliest deadline goes first."""

from collections.abc import Sequence

from everlite._speech.backend import SpeechBackend
from everlite._speech.task import Output, TransducerTask, Work

MAX_BATCH = 8  # voices in a step


class SpeechRunner:
    def __init__(self, backend: SpeechBackend) -> None:
        self._backend = backend

    def admit(self, tasks: Sequence[TransducerTask]) -> list[TransducerTask]:
        """All, since each brings its own state."""
        return list(tasks)

    def choose(self, active: Sequence[TransducerTask]) -> tuple[Sequence[TransducerTask], int]:
        due = sorted(active, key=lambda task: task.deadline)
        size = due[0].chunk.size
        return [task for task in due if task.chunk.size == size][:MAX_BATCH], size

    def run(self, tasks: Sequence[TransducerTask], work: Sequence[Work]) -> list[Output]:
        voices = [voice for voice, _ in work]
        chunks = [chunk for _, chunk in work]
        outputs = []
        for voice, encoded in zip(voices, self._backend.encode(voices, chunks), strict=True):
            outputs.append((encoded, self._backend.decode(encoded.frames, voice.prediction)))
        return outputs

    def release(self, task: TransducerTask) -> None:
        """It holds nothing for a task."""

    def close(self) -> None:
        self._backend.release()
