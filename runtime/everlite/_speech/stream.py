"""One recording, as it arrives."""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from everlite._speech import speakers as activities
from everlite._speech.audio import Resampler, checked_samples
from everlite._speech.chunks import Chunk, Chunker
from everlite._speech.mel import LogMel
from everlite._speech.transcript import Transcript, Writer, transcript
from everlite._speech.voice import Voice
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.bundle import PathLike
from everlite.format.manifest import FRAME_SECONDS, HOP, RATE

if TYPE_CHECKING:
    from everlite._speech.model import SpeechModel

Speakers = PathLike | Sequence[str] | ArrayLike

_BLOCK = 4 * RATE  # samples taken in at once, which bounds the memory of a long push
TRAILING_SILENCE = 7680  # samples, 0.48 s. A model writes a word a little after its end, so it must hear past that
_MOST_LAG_SECONDS, _MOST_LEAD_SECONDS = 60, 5


class SpeechStream:
    """Get one from `SpeechModel.stream`. Streams that are pushed at the same time share their steps."""

    def __init__(self, model: "SpeechModel", prompt: int, speakers: Any, rate: int, live: bool, name: object) -> None:
        self._model, self._prompt, self._live = model, prompt, live
        self.chunk_seconds = (model.lookahead + 1) * FRAME_SECONDS
        self._resample, self._mel = Resampler(rate), LogMel(model._manifest.mel)
        self._names: list[str] = []
        # bool [frames, speakers], from frame `_activity_from` on. Once it is `_complete`, silence follows it.
        self._activity: Array | None = None
        self._activity_from, self._complete = 0, False
        if isinstance(speakers, str | os.PathLike):
            (self._names, self._activity), self._complete = activities.read_rttm(speakers, name), True
        elif isinstance(speakers, list | tuple) and speakers and all(isinstance(item, str) for item in speakers):
            if len(set(speakers)) < len(speakers):
                raise Error("each speaker needs a name of their own")
            self._add_activity(np.zeros((0, len(speakers))))
            self._names = list(speakers)
        elif speakers is not None:
            self._add_activity(speakers)
            self._complete = True
        self._chunker = Chunker(self._mel, pad_and_drop=bool(self._names))
        self._voices: dict[str | None, tuple[Voice, Writer]] = {}
        self._unread: list[Array] = []  # pushed, and not yet given to the front end
        self._new_text, self._last_speaker = "", ""
        self._length: int | None = None  # samples of audio, once it has ended and silence follows
        self._began: float | None = None
        self._lock = threading.RLock()

    def _add_activity(self, activity: object) -> None:
        rows = activities.checked_activity(activity, len(self._names))
        self._names = self._names or [f"speaker_{index}" for index in range(rows.shape[1])]
        self._activity = rows if self._activity is None else np.concatenate([self._activity, rows])

    def _accept(self, samples: ArrayLike, activity: ArrayLike | None) -> None:
        """Refuses bad input before it changes anything."""
        if self._mel.ended:
            raise Error("this stream is finished; start another")
        checked = checked_samples(samples)
        if activity is not None:
            if self._complete or (self._mel.samples and not self._names):
                raise Error("activity must come from the first push on, and only if `speakers` has not given it")
            if not self._names:
                self._chunker = Chunker(self._mel, pad_and_drop=True)
            self._add_activity(activity)
        if self._activity is not None and not self._complete:
            lag = self._mel.samples / RATE - (self._activity_from + len(self._activity)) * FRAME_SECONDS
            if lag > _MOST_LAG_SECONDS:
                raise Error(f"the audio is over {_MOST_LAG_SECONDS} s ahead of its activity; push the activity too")
        self._began = self._began or time.monotonic()
        self._unread.append(checked)

    @property
    def _urgent(self) -> bool:
        """Audio that comes faster than it could be spoken has no listener waiting for each word."""
        return self._live and self._mel.samples / RATE < time.monotonic() - (self._began or 0) + _MOST_LEAD_SECONDS

    def _voice(self, name: str | None) -> Voice:
        if name not in self._voices:
            model = self._model
            self._voices[name] = Voice(model._manifest, self._prompt), Writer(model.tokenizer, model._anchor)
        return self._voices[name][0]

    def _next_chunk(self) -> Chunk | None:
        chunk, wide = self._model.lookahead + 1, self._model._manifest.wide
        frames = self._chunker.available(chunk)
        if self._activity is not None and not (self._complete or self._mel.ended):
            frames = min(
                frames, (self._activity_from + len(self._activity) - self._chunker.next_frame) // chunk * chunk
            )
        most = chunk if self._live or self._names else wide // chunk * chunk
        if frames < (1 if self._mel.ended else most):
            return None
        size = wide if most > chunk and frames > 2 * chunk else chunk  # a short tail is not worth a wide step
        return self._chunker.take(min(frames, most, size), size)

    def _shares(self, chunk: Chunk) -> Iterator[tuple[Voice, Chunk]]:
        """A speaker runs if it is active in this chunk or the one before, so that its last word can come out."""
        if self._activity is None:
            yield self._voice(None), chunk
            return
        before = chunk.first - self._activity_from
        recent = np.zeros((before + chunk.size, len(self._names)), bool)
        recent[: len(self._activity)] = self._activity[: len(recent)]
        self._activity, self._activity_from = self._activity[before:], chunk.first
        for speaker in np.flatnonzero(recent.any(axis=0)):
            yield self._voice(self._names[speaker]), chunk.of_speaker(recent[before:, speaker])

    def _plan(self) -> list[Voice] | None:
        """The voices that have a chunk to run, if need be after queueing the next. None if it needs more audio."""
        while not (voices := [voice for voice, _ in self._voices.values() if voice.waiting]):
            if chunk := self._next_chunk():
                deadline = time.monotonic() + chunk.size * FRAME_SECONDS if self._urgent else math.inf
                for voice, share in self._shares(chunk):
                    voice.waiting.append((deadline, share))
            elif self._unread:
                samples = self._unread.pop(0)
                self._unread[:0] = [samples[_BLOCK:]] if len(samples) > _BLOCK else []
                self._mel.push(self._resample(samples[:_BLOCK]))
            else:
                return None
        return voices

    def _collect(self) -> None:
        for name, (voice, writer) in self._voices.items():
            while voice.heard:
                text = writer.add(*voice.heard.popleft())
                if text and name and name != self._last_speaker:
                    text, self._last_speaker = "\n" * bool(self._last_speaker) + f"{name}: {text.lstrip()}", name
                self._new_text += text

    def _take_text(self) -> str:
        self._collect()
        text, self._new_text = self._new_text, ""
        return text

    def push(self, samples: ArrayLike, activity: ArrayLike | None = None) -> str:
        """Takes mono samples, runs the chunks that they complete, and returns the new text.

        activity: the next rows of [frames of 80 ms, speakers], each the chance that the speaker is talking. A chunk
        waits for both its samples and its activity.
        """
        with self._lock:
            self._accept(samples, activity)
            self._model._advance([self])
            return self._take_text()

    def _end_audio(self) -> None:
        if self._length is None:
            self._mel.push(self._resample(np.zeros(0, np.float32), last=True))
            self._length = self._mel.samples
        if self._length >= HOP:  # less has no frame, and silence alone is not worth a step
            self._mel.push(np.zeros(self._length + TRAILING_SILENCE - self._mel.samples, np.float32))
        self._mel.ended = True

    def flush(self) -> str:
        """Ends the audio, and returns the text that `push` has not."""
        with self._lock:
            if not self._mel.ended:
                self._model._advance([self])
                self._end_audio()
            self._model._advance([self])
            return self._take_text()

    def finish(self) -> Transcript:
        """Ends the audio, and returns the whole transcript."""
        self.flush()
        return self.transcript

    @property
    def transcript(self) -> Transcript:
        """So far."""
        with self._lock:
            self._collect()
            return transcript({name: writer for name, (_, writer) in self._voices.items()}, self.seconds)

    @property
    def seconds(self) -> float:
        """Of audio so far."""
        samples = self._mel.samples if self._length is None else self._length
        return samples / RATE
