"""A loaded speech model."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from everlite._audio.reading import open_audio
from everlite._audio.resampling import ResumableResampler
from everlite._audio.samples import checked_samples
from everlite._engine.scheduler import Scheduler
from everlite._engine.status import Status
from everlite._speech.activity import Activity, checked_rows
from everlite._speech.backend import HostSpeechBackend, SpeechBackend
from everlite._speech.front_end import BLOCK, FrontEnd
from everlite._speech.mel import LogMel
from everlite._speech.recording import Recording, Settings
from everlite._speech.rttm import read_rttm
from everlite._speech.runner import MAX_BATCH, SpeechRunner
from everlite._speech.state import StreamState
from everlite._speech.stream import SpeechStream
from everlite._speech.transcriber import Transcriber
from everlite._speech.transcript import Transcript
from everlite._speech.voice import Voice
from everlite._speech.writer import Writer, find_anchor
from everlite.common import checks
from everlite.common.errors import Error
from everlite.format.bundle import Bundle, PathLike
from everlite.format.manifest import HOP, RATE, SUBSAMPLING, SpeechManifest
from everlite.text.opening import open_tokenizer

Speakers = PathLike | Sequence[str] | ArrayLike


class SpeechModel:
    """Get one from `load`. Any thread may use it at any time."""

    def __init__(
        self, bundle: Bundle[SpeechManifest], lookahead: int | None, threads: int, backend: SpeechBackend | None = None
    ) -> None:
        self._manifest = bundle.manifest
        self.path = bundle.folder
        self.threads = threads
        self.languages = sorted(self._manifest.languages)
        self.lookahead = _checked_lookahead(self._manifest, lookahead)
        self._backend = backend or HostSpeechBackend(bundle, self.lookahead, threads)
        self._backend.load()
        self._scheduler = Scheduler(SpeechRunner(self._backend), max_active=sys.maxsize)
        self._transcriber = Transcriber(self._scheduler)
        self.tokenizer = open_tokenizer(bundle)
        anchor = find_anchor(self.tokenizer, self._manifest.vocabulary)
        self._new_writer = functools.partial(Writer.empty, self.tokenizer, anchor)

    def stream(
        self, language: str | None = None, speakers: Speakers | None = None, *, rate: int = RATE, live: bool = True
    ) -> SpeechStream:
        """A new stream of samples at `rate`.

        speakers: an RTTM file, an array [frames of 80 ms, speakers], or the names for the activity that `push` brings.
        live: each chunk runs as soon as it is complete, ahead of any text model. Otherwise many run in each step.
        """
        if not isinstance(live, int | np.bool_ | None):
            raise Error(f"live must be True or False, not {live!r:.40}")
        return self._stream(language, _activity(speakers, None), rate, bool(live))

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
    ) -> Transcript:
        """A file of any length, or samples at 16 kHz. `progress` hears the seconds done, and the file's if known."""
        if progress is not None and not callable(progress):
            raise Error(f"progress must be a function of two numbers, not {progress!r:.40}")
        name = None
        if isinstance(audio, str | os.PathLike):
            name = checks.path("audio", audio).stem
        activity = _activity(speakers, name)
        stream = self._stream(language, activity, RATE, live=False)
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
        silence = np.zeros((self.lookahead + 1) * SUBSAMPLING * HOP, np.float32)
        self.push({self.stream(): silence for _ in range(count)})

    def release(self) -> None:
        """Frees the weights, the buffers and the threads until the next chunk. Streams keep their state."""
        self._scheduler.between_steps(self._backend.release)

    def status(self) -> Status:
        due = len([task for task in self._scheduler.active if not task.ended])
        running = min(due, MAX_BATCH)
        return Status(running, due - running, 0, self._scheduler.steps, self._scheduler.rows, 0)

    def generate(self, *_: object, **__: object) -> NoReturn:
        raise Error(f"{self._manifest.source} is a speech model; use `transcribe`")

    session = generate

    def close(self) -> None:
        self._scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, language: str | None, activity: Activity | None, rate: int, live: bool) -> SpeechStream:
        manifest = self._manifest
        voice = Voice.initial(manifest, self._prompt(language))
        settings = Settings(self.lookahead + 1, manifest.wide, live, voice, self._new_writer)
        state = StreamState(FrontEnd(LogMel.empty(manifest.mel)), activity)
        return SpeechStream(self._transcriber, Recording(settings, ResumableResampler(rate), state))

    def _prompt(self, language: str | None) -> int:
        if language is None:
            return self._manifest.default_prompt
        wanted = str(language).lower().replace("_", "-")
        known = {name.lower(): prompt for name, prompt in self._manifest.languages.items()}
        if wanted in known:
            return known[wanted]
        for name, prompt in known.items():  # a bare language stands for its first region, as `ja` does for `ja-JP`
            if name.startswith(f"{wanted}-"):
                return prompt
        raise Error(f"this model does not know the language {language!r:.40}; it knows {', '.join(self.languages)}")


def _checked_lookahead(manifest: SpeechManifest, lookahead: int | None) -> int:
    if lookahead is None:
        lookahead = manifest.default_lookahead
    lookahead = checks.integer("lookahead", lookahead, 0)
    if lookahead not in manifest.lookaheads:
        trained = ", ".join(map(str, manifest.lookaheads))
        raise Error(f"this model was not trained for look-ahead {lookahead}; choose from {trained}")
    return lookahead


def _activity(speakers: Any, recording: str | None) -> Activity | None:
    if speakers is None:
        return None
    if isinstance(speakers, str | os.PathLike):
        return read_rttm(checks.path("speakers", speakers), recording)
    if isinstance(speakers, list | tuple) and speakers and all(isinstance(item, str) for item in speakers):
        return Activity.named(speakers)
    return Activity.numbered(checked_rows(speakers), complete=True)
