"""A loaded speech model."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from everlite._audio.reading import open_audio
from everlite._audio.samples import checked_samples
from everlite._engine.scheduler import Scheduler
from everlite._engine.status import Status
from everlite._speech.activity import Activity, checked_rows
from everlite._speech.detector import Detector
from everlite._speech.front_end import BLOCK
from everlite._speech.recogniser import Recogniser, Request
from everlite._speech.rttm import read_rttm
from everlite._speech.runner import MAX_BATCH
from everlite._speech.stream import SpeechStream
from everlite._speech.transcriber import Transcriber
from everlite._speech.transcript import Transcript
from everlite._speech.transducing import TransducerRecogniser
from everlite._speech.whisper.recogniser import WhisperRecogniser
from everlite.common import checks
from everlite.common.errors import Error
from everlite.format.bundle import Bundle, PathLike
from everlite.format.manifest import RATE
from everlite.format.seq2seq import Seq2SeqManifest
from everlite.text.opening import open_tokenizer

Speakers = PathLike | Sequence[str] | ArrayLike


class SpeechModel:
    """Get one from `load`. Any thread may use it at any time."""

    def __init__(self, bundle: Bundle[Any], lookahead: int | None, threads: int, backend: Any = None) -> None:
        self._source = bundle.manifest.source
        self.path = bundle.folder
        self.threads = threads
        self.tokenizer = open_tokenizer(bundle)
        self.detector = Detector.open(bundle)  # of voice activity; not public
        self._recogniser: Recogniser
        if isinstance(bundle.manifest, Seq2SeqManifest):
            self._recogniser = WhisperRecogniser(bundle, self.tokenizer, self.detector, lookahead, threads)
        else:
            self._recogniser = TransducerRecogniser(bundle, self.tokenizer, self.detector, lookahead, threads, backend)
        self.languages = self._recogniser.languages
        self.lookahead = self._recogniser.lookahead
        self.takes_prompt = self._recogniser.takes_prompt
        self._scheduler: Scheduler[Any] = Scheduler(self._recogniser.runner, max_active=sys.maxsize)
        self._transcriber = Transcriber(self._scheduler)

    def stream(
        self,
        language: str | None = None,
        speakers: Speakers | None = None,
        *,
        rate: int = RATE,
        live: bool = True,
        prompt: str | None = None,
        translate: bool = False,
        skip_silence: bool = True,
    ) -> SpeechStream:
        """A new stream of samples at `rate`.

        speakers: an RTTM file, an array [frames of 80 ms, speakers], or the names for the activity that `push` brings.
        live: each chunk runs as soon as it is complete, ahead of any text model. Otherwise many run in each step.
        prompt: text that comes before the audio, such as names to spell. Only if the model `takes_prompt`.
        translate: into English, for a multilingual Whisper model.
        skip_silence: whether the model is spared long stretches in which the bundle's detector hears no voice.
        """
        return self._stream(language, _activity(speakers, None), rate, live, prompt, translate, skip_silence)

    def push(self, samples: Mapping[SpeechStream, ArrayLike]) -> dict[SpeechStream, str]:
        """`SpeechStream.push` for several streams, which share their steps. If one refuses its input, all do."""
        if not isinstance(samples, Mapping):
            raise Error(f"push takes a dictionary from streams to their samples, not {type(samples).__name__}")
        recordings = {}
        checked = {}
        for stream, values in samples.items():
            if not isinstance(stream, SpeechStream) or stream.transcriber is not self._transcriber:
                raise Error("each key must be a stream of this model")
            recordings[stream] = stream.recording
            checked[stream.recording] = checked_samples(values)
        self._transcriber.take(checked)
        self._transcriber.advance(list(checked))
        return self._transcriber.new_text(recordings)

    def transcribe(
        self,
        audio: PathLike | BinaryIO | ArrayLike,
        language: str | None = None,
        speakers: Speakers | None = None,
        *,
        progress: Callable[[float, float | None], object] | None = None,
        prompt: str | None = None,
        translate: bool = False,
        skip_silence: bool = True,
    ) -> Transcript:
        """A file of any length, or samples at 16 kHz. `progress` hears the seconds done, and the file's if known."""
        if progress is not None and not callable(progress):
            raise Error(f"progress must be a function of two numbers, not {progress!r:.40}")
        name = None
        if isinstance(audio, str | os.PathLike):
            name = checks.path("audio", audio).stem
        activity = _activity(speakers, name)
        stream = self._stream(language, activity, RATE, False, prompt, translate, skip_silence)
        source: Any = audio
        if name is None and not hasattr(audio, "read"):
            samples = checked_samples(audio)
            for start in range(0, len(samples), BLOCK):  # a push copies what it takes
                stream.push(samples[start : start + BLOCK])
            return stream.finish()
        with open_audio(source) as blocks:
            for block in blocks:
                stream.push(block)
                if progress:
                    progress(stream.seconds, blocks.seconds)
        return stream.finish()

    def prepare(self, streams: int = 1) -> None:
        """Readies the graphs and the buffers for that many live streams or speakers, so no first chunk waits."""
        count = checks.integer("streams", streams, 1, MAX_BATCH)
        opened = [self.stream(skip_silence=False) for _ in range(count)]
        silence = np.zeros(round(opened[0].chunk_seconds * RATE), np.float32)
        self.push(dict.fromkeys(opened, silence))

    def release(self) -> None:
        """Frees the weights, the buffers and the threads until the next chunk. Streams keep their state."""
        self._scheduler.between_steps(self._recogniser.runner.close)

    def status(self) -> Status:
        due = len([task for task in self._scheduler.active if not task.ended])
        running = min(due, MAX_BATCH)
        return Status(running, due - running, 0, self._scheduler.steps, self._scheduler.rows, 0)

    def generate(self, *_: object, **__: object) -> NoReturn:
        raise Error(f"{self._source} is a speech model; use `transcribe`")

    session = generate
    embed = generate

    def close(self) -> None:
        self._scheduler.close()
        if self.detector:
            self.detector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(
        self,
        language: str | None,
        activity: Activity | None,
        rate: int,
        live: bool,
        prompt: str | None,
        translate: bool,
        skip_silence: bool,
    ) -> SpeechStream:
        for name, flag in {"live": live, "translate": translate, "skip_silence": skip_silence}.items():
            if not isinstance(flag, int | np.bool_ | None):
                raise Error(f"{name} must be True or False, not {flag!r:.40}")
        if not isinstance(prompt, str | None):
            raise Error(f"prompt must be text, not {prompt!r:.40}")
        request = Request(language, activity, rate, bool(live), prompt or "", bool(translate), bool(skip_silence))
        return SpeechStream(self._transcriber, self._recogniser.recording(request))


def _activity(speakers: Any, recording: str | None) -> Activity | None:
    if speakers is None:
        return None
    if isinstance(speakers, str | os.PathLike):
        return read_rttm(checks.path("speakers", speakers), recording)
    if isinstance(speakers, list | tuple) and speakers and all(isinstance(item, str) for item in speakers):
        return Activity.named(speakers)
    return Activity.numbered(checked_rows(speakers), complete=True)
