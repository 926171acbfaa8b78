"""Everything that a stream has taken, heard and written, as one record that is replaced whole."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from everlite._speech.activity import Activity
from everlite._speech.chunks import PAD_AND_DROP, PLAIN, Chunk, Chunker
from everlite._speech.front_end import FrontEnd
from everlite._speech.log import Log
from everlite._speech.task import Heard
from everlite._speech.voice import Voice
from everlite._speech.writer import Writer
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.manifest import FRAME_SECONDS

NewWriter = Callable[[], Writer]

_MAX_LAG_SECONDS = 60  # of the activity behind the audio


@dataclass(frozen=True)
class StreamState:
    audio: FrontEnd
    activity: Activity | None
    began: float | None = None  # the clock at the first push
    next_frame: int = 0  # of the encoder, in what it hears
    voices: Mapping[str | None, Voice] = field(default_factory=dict)  # by speaker, in order of first speech
    writers: Mapping[str | None, Writer] = field(default_factory=dict)
    text: Log[str] = field(default_factory=lambda: Log([]))  # as `push` returns it
    last_speaker: str | None = None  # in `text`

    @property
    def chunker(self) -> Chunker:
        if self.activity:
            return PAD_AND_DROP
        return PLAIN

    def frames_heard(self, chunk_frames: int) -> int:
        """Encoder frames that have their audio."""
        return self.chunker.available(self.audio.mel, self.next_frame, chunk_frames)

    def frames_ready(self, chunk_frames: int) -> int:
        """Those that have their activity too."""
        frames = self.frames_heard(chunk_frames)
        if not self.activity or self.activity.complete or self.audio.ended:
            return frames
        return min(frames, (self.activity.end - self.next_frame) // chunk_frames * chunk_frames)

    def after_push(self, blocks: tuple[Array, ...], rows: Array | None, rate: int) -> "StreamState":
        if self.audio.ended:
            raise Error("this stream is finished; start another")
        activity = self.activity
        if rows is not None:
            activity = self._activity_with(rows)
        if blocks and activity and not activity.complete:
            lag = self.audio.taken / rate - activity.end * FRAME_SECONDS
            if lag > _MAX_LAG_SECONDS:
                raise Error(f"the audio is over {_MAX_LAG_SECONDS} s ahead of its activity; push the activity too")
        audio = self.audio.extended(blocks)
        if activity:  # it tells who is silent, and its rows follow the recording's clock
            audio = replace(audio, gate=None)
        return replace(self, audio=audio, activity=activity, began=self.began or time.monotonic())

    def _activity_with(self, rows: Array) -> Activity:
        if self.activity and not self.activity.complete:
            return self.activity.extended(rows)
        if self.activity or self.audio.mel.samples:
            raise Error("activity must come from the first push on, and only if `speakers` has not given it")
        return Activity.numbered(rows, complete=False)

    def after_chunk(self, chunk: Chunk, heard: Mapping[str | None, Heard], new_writer: NewWriter) -> "StreamState":
        """`heard` has the speakers that ran."""
        voices = {**self.voices, **{speaker: result.voice for speaker, result in heard.items()}}
        writers = dict(self.writers)
        last_speaker = self.last_speaker
        gate = self.audio.gate
        texts = []
        for speaker in voices:
            if speaker not in heard:
                continue
            writer = writers.get(speaker) or new_writer()
            tokens = heard[speaker].tokens
            if gate:
                tokens = [(token, gate.recording_frame(frame)) for token, frame in tokens]
            writers[speaker], text = writer.extended(tokens)
            if not text:
                continue
            if speaker and speaker != last_speaker:
                text = f"{speaker}: {text.lstrip()}"
                if last_speaker:
                    text = "\n" + text
                last_speaker = speaker
            texts.append(text)
        next_frame = chunk.first + chunk.frames
        mel = self.audio.mel.since(self.chunker.first_mel_frame(next_frame))
        audio = replace(self.audio, mel=mel, gate=gate and gate.since(next_frame))
        activity = self.activity and self.activity.since(chunk.first)
        all_text = self.text.extended(texts)
        return StreamState(audio, activity, self.began, next_frame, voices, writers, all_text, last_speaker)
