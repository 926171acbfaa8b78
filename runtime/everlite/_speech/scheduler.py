"""The speech loop. As with text, whoever waits runs the next step, for everyone. The earliest deadline goes first."""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from everlite._engine.old_scheduler import Counters, reported
from everlite._engine.turn import Turn
from everlite._native import litert, weight_cache
from everlite._speech.encoder import MOST_ROWS, Encoder
from everlite._speech.transducer import Transducer
from everlite._speech.voice import Voice
from everlite.common.errors import Error
from everlite.format.bundle import Bundle
from everlite.format.manifest import GRAPH, SpeechManifest


@dataclass(frozen=True)
class Graphs:
    model: litert.CompiledModel
    encoder: Encoder
    transducer: Transducer


class SpeechScheduler:
    def __init__(self, bundle: Bundle[SpeechManifest], chunk: int, threads: int) -> None:
        self._bundle, self._chunk, self._threads = bundle, chunk, threads
        self.turn, self.counters, self.closed = Turn(), Counters(), False
        self._graphs: Graphs | None = None
        self._voices: list[Voice] = []  # whose owners are waiting
        self._lock = threading.Lock()  # guards that list, so that a voice can join it during a step

    @property
    def waiting(self) -> int:
        return len(self._voices)

    def graphs(self) -> Graphs:
        """Call it between steps."""
        if self.closed:
            raise Error("the model is closed; load it again")
        if not self._graphs:
            bundle = self._bundle
            bundle.check()
            model = weight_cache.compile_cached(bundle.folder / GRAPH, bundle.packed_folder, self._threads)
            self._graphs = Graphs(
                model, Encoder(model, bundle.manifest, self._chunk), Transducer(model, bundle.manifest)
            )
        return self._graphs

    def release(self) -> None:
        with self.turn.between_steps():
            if self._graphs:
                self._graphs.model.close()
            self._graphs = None

    def run(self, voices: Sequence[Voice]) -> None:
        """Returns when their chunks are done. After a failure the chunk is still waiting, and can be run again."""
        for voice in voices:
            voice.error = None
        try:
            with self._lock:
                self._voices += voices
            self.turn.step_until(functools.partial(_settled, voices), self._step)
        finally:
            with self._lock:
                self._voices = [voice for voice in self._voices if voice not in voices]
        if error := next((voice.error for voice in voices if voice.error), None):
            raise error

    def _step(self) -> None:
        with self._lock:
            due = sorted((v for v in self._voices if v.waiting and not v.error), key=lambda v: v.waiting[0][0])
        voices = [voice for voice in due if voice.waiting[0][1].size == due[0].waiting[0][1].size][:MOST_ROWS]
        chunks = [voice.waiting[0][1] for voice in voices]
        if not voices:
            return
        try:
            graphs = self.graphs()
            outputs = graphs.encoder.run(voices, chunks)
            self.counters.steps += 1
            for voice, chunk, (frames, rows, gated) in zip(voices, chunks, outputs, strict=True):
                tokens, voice.prediction = graphs.transducer.decode(frames, voice.prediction)
                voice.commit(rows, gated)
                voice.heard.extend((token, chunk.first + frame) for token, frame in tokens)
                voice.waiting.popleft()
                self.counters.rows += chunk.frames
        except Exception as error:
            for voice in voices:
                voice.error = reported(error)


def _settled(voices: Sequence[Voice]) -> bool:
    return any(voice.error for voice in voices) or not any(voice.waiting for voice in voices)
