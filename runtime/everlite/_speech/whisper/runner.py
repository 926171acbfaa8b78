"""An encoder-decoder's side of the scheduler. Windows are encoded one at a time, and share the decoder's steps."""

from collections.abc import Sequence
from typing import Any

from everlite._speech.whisper.alignment import token_starts
from everlite._speech.whisper.backend import Rows, Seq2SeqBackend, open_backend
from everlite._speech.whisper.features import log_mel
from everlite._speech.whisper.task import Align, Encode, WindowTask, Work
from everlite.common import machine
from everlite.format.bundle import Bundle
from everlite.format.seq2seq import CROSS_STATE, STRIDE, Seq2SeqManifest

_MOST_WINDOWS = 8  # in a step


class WindowRunner:
    def __init__(self, bundle: Bundle[Seq2SeqManifest], threads: int) -> None:
        self._bundle = bundle
        self._threads = threads
        manifest = bundle.manifest
        window_bytes = manifest.states[CROSS_STATE].slot_bytes * (manifest.frames + manifest.max_context)
        self.batch_size = max(1, min(_MOST_WINDOWS, machine.default_budget() // window_bytes))
        self._backend: Seq2SeqBackend | None = None

    def load(self) -> Seq2SeqBackend:
        if self._backend is None:
            self._backend = open_backend(self._bundle, self._threads)
        return self._backend

    def admit(self, tasks: Sequence[WindowTask]) -> list[WindowTask]:
        return list(tasks[: self.batch_size])

    def choose(self, active: Sequence[WindowTask]) -> tuple[Sequence[WindowTask], int]:
        """Live windows go first. Work that cannot be shared goes before decoding, so that more windows share that."""
        due = [task for task in active if task.live] or active
        alone = [task for task in due if task.cache is None or task.heard.ending is not None]
        return alone[:1] or due, self._bundle.manifest.max_context

    def run(self, tasks: Sequence[WindowTask], work: Sequence[Work]) -> Sequence[Any]:
        backend = self.load()
        manifest = self._bundle.manifest
        match work[0]:
            case Encode(samples):
                return [backend.encode(log_mel(samples, manifest.mel, STRIDE * manifest.frames))]
            case Align(cache, queries, first_row, frames):
                return [token_starts(backend.attention_weights(cache, queries, frames), first_row)]
        return backend.decode([rows for rows in work if isinstance(rows, Rows)])

    def release(self, task: WindowTask) -> None:
        task.free()

    def close(self) -> None:
        backend = self._backend
        self._backend = None  # first, so that an interrupt cannot leave closed graphs in use
        if backend:
            backend.model.close()
