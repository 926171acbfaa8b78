"""A loaded speech model."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, BinaryIO, NoReturn, Self

from numpy.typing import ArrayLike

from everlite._engine.precedence import PRECEDENCE
from everlite._engine.status import Status
from everlite._speech.audio import checked_samples, open_audio
from everlite._speech.encoder import MOST_ROWS
from everlite._speech.scheduler import SpeechScheduler
from everlite._speech.stream import Speakers, SpeechStream
from everlite._speech.transcript import Transcript
from everlite.common import checks
from everlite.common.errors import Error
from everlite.format.bundle import Bundle, PathLike
from everlite.format.manifest import RATE, SpeechManifest
from everlite.text.opening import open_tokenizer


class SpeechModel:
    """Get one from `load`. Any thread may use it at any time."""

    def __init__(self, bundle: Bundle[SpeechManifest], lookahead: int | None, threads: int) -> None:
        self._manifest = manifest = bundle.manifest
        self.path, self.threads, self.languages = bundle.folder, threads, sorted(manifest.languages)
        self.lookahead = manifest.default_lookahead if lookahead is None else checks.integer("lookahead", lookahead, 0)
        if self.lookahead not in manifest.lookaheads:
            trained = ", ".join(map(str, manifest.lookaheads))
            raise Error(f"this model was not trained for look-ahead {lookahead}; choose from {trained}")
        self._scheduler = SpeechScheduler(bundle, self.lookahead + 1, threads)
        self._scheduler.graphs()
        self.tokenizer = open_tokenizer(bundle)
        self._anchor = next(([i] for i in range(manifest.vocabulary) if self.tokenizer.decode_ids([i]).isalnum()), [])

    def _prompt(self, language: str | None) -> int:
        if language is None:
            return self._manifest.default_prompt
        wanted = str(language).lower().replace("_", "-")
        known = {name.lower(): prompt for name, prompt in self._manifest.languages.items()}
        # A bare language stands for its first region, as `ja` does for `ja-JP`.
        for name in [wanted, *(name for name in known if name.startswith(f"{wanted}-"))]:
            if name in known:
                return known[name]
        raise Error(f"this model does not know the language {language!r:.40}; it knows {', '.join(self.languages)}")

    def _advance(self, streams: Sequence[SpeechStream]) -> None:
        """Runs all the chunks that the streams have the audio for."""
        try:
            while voices := [voice for stream in streams for voice in stream._plan() or []]:
                with PRECEDENCE.claim() if any(stream._urgent for stream in streams) else nullcontext():
                    self._scheduler.run(voices)
                for stream in streams:
                    stream._collect()
        finally:
            for stream in streams:  # what a failure leaves unread is in the caller's buffer, which it may reuse
                stream._unread = [samples.copy() for samples in stream._unread]

    def stream(
        self, language: str | None = None, speakers: Speakers | None = None, *, rate: int = RATE, live: bool = True
    ) -> SpeechStream:
        """A new stream of samples at `rate`.

        speakers: an RTTM file, an array [frames of 80 ms, speakers], or the names for the activity that `push` brings.
        live: each chunk runs as soon as it is complete, ahead of any text model. Otherwise many run in each step.
        """
        return SpeechStream(self, self._prompt(language), speakers, rate, live, None)

    def push(self, samples: Mapping[SpeechStream, ArrayLike]) -> dict[SpeechStream, str]:
        """`SpeechStream.push` for several streams, which share their steps."""
        if not all(isinstance(stream, SpeechStream) and stream._model is self for stream in samples):
            raise Error("each key must be a stream of this model")
        checked = {stream: checked_samples(values) for stream, values in samples.items()}
        with ExitStack() as stack:
            for stream in sorted(checked, key=id):
                stack.enter_context(stream._lock)
                stream._accept(checked[stream], None)
            self._advance(list(checked))
            return {stream: stream._take_text() for stream in checked}

    def transcribe(
        self,
        audio: PathLike | BinaryIO | ArrayLike,
        language: str | None = None,
        speakers: Speakers | None = None,
        *,
        progress: Callable[[float, float | None], object] | None = None,
    ) -> Transcript:
        """A file of any length, or samples at 16 kHz. `progress` hears the seconds done, and the file's if known."""
        stream = SpeechStream(self, self._prompt(language), speakers, RATE, live=False, name=audio)
        source: Any = audio
        if not isinstance(audio, str | os.PathLike) and not hasattr(audio, "read"):
            stream.push(source)
            return stream.finish()
        with open_audio(source) as blocks:
            for block in blocks:
                stream.push(block)
                if progress:
                    progress(stream.seconds, blocks.seconds)
        return stream.finish()

    def prepare(self, streams: int = 1) -> None:
        """Readies the graphs and the buffers for that many live streams or speakers, so no first chunk waits."""
        idle = [self.stream() for _ in range(checks.integer("streams", streams, 1, MOST_ROWS))]
        self.push(dict.fromkeys(idle, [0.0] * (RATE * (self.lookahead + 1) * 80 // 1000)))

    def release(self) -> None:
        """Frees the weights, the buffers and the threads until the next chunk. Streams keep their state."""
        self._scheduler.release()

    def status(self) -> Status:
        s = self._scheduler
        return Status(min(s.waiting, MOST_ROWS), max(0, s.waiting - MOST_ROWS), 0, s.counters.steps, s.counters.rows, 0)

    def generate(self, *_: object, **__: object) -> NoReturn:
        raise Error(f"{self._manifest.source} is a speech model; use `transcribe`")

    session = generate

    def close(self) -> None:
        self._scheduler.closed = True
        self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
