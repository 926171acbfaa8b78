"""One stream's place in its audio, and the steps that move it on."""

from dataclasses import dataclass, replace

from everlite._audio.resampling import ResumableResampler
from everlite._speech.chunks import Chunk
from everlite._speech.recogniser import is_at_speaking_pace
from everlite._speech.state import NewWriter, StreamState
from everlite._speech.task import TransducerTask
from everlite._speech.transcript import Transcript, transcript
from everlite._speech.voice import Voice
from everlite.format.manifest import FRAME_SECONDS, RATE


@dataclass(frozen=True)
class Settings:
    chunk_frames: int
    wide_frames: int  # in a step over a whole file
    live: bool
    first_voice: Voice
    new_writer: NewWriter


@dataclass(frozen=True)
class Step:
    chunk: Chunk
    tasks: dict[str | None, TransducerTask]  # by speaker; none if all are silent


class Recording:
    """Every change is one assignment to `state`, under the transcriber's lock. Reading it needs no lock."""

    def __init__(self, settings: Settings, resampler: ResumableResampler, state: StreamState) -> None:
        self.settings = settings
        self.rate = resampler.rate
        self.chunk_seconds = settings.chunk_frames * FRAME_SECONDS
        self._resampler = resampler
        self.state = state
        self.returned = 0  # items of `state.text` that a caller has been given

    def plan(self) -> Step | None:
        """For the next chunk, if all of it has come. Changes nothing."""
        state = self.state
        chunk = self._next_chunk(state)
        if chunk is None:
            return None
        chunks: dict[str | None, Chunk] = {None: chunk}
        if state.activity:
            chunks = state.activity.split(chunk)
        live = self._has_listener(state)
        tasks = {}
        for speaker, own in chunks.items():
            tasks[speaker] = TransducerTask(state.voices.get(speaker, self.settings.first_voice), own, live)
        return Step(chunk, tasks)

    def commit(self, step: Step) -> None:
        """Once all its tasks have finished."""
        if self.state.next_frame != step.chunk.first:  # another thread pushes to this stream too, and was first
            return
        heard = {speaker: task.result for speaker, task in step.tasks.items() if task.result}
        self.state = self.state.after_chunk(step.chunk, heard, self.settings.new_writer)

    @property
    def can_read(self) -> bool:
        """Audio stays unread while a chunk waits for its activity."""
        state = self.state
        chunk_frames = self.settings.chunk_frames
        return state.audio.can_read and state.frames_ready(chunk_frames) == state.frames_heard(chunk_frames)

    def read(self) -> None:
        if self.state.audio.can_read:
            self.state = replace(self.state, audio=self.state.audio.after_reading(self._resampler))

    def end(self) -> None:
        self.state = replace(self.state, audio=replace(self.state.audio, ended=True))

    @property
    def seconds(self) -> float:
        audio = self.state.audio
        if audio.length is None:
            return audio.taken / self.rate
        return audio.length / RATE

    @property
    def activity_frames(self) -> int:
        activity = self.state.activity
        if activity is None:
            return 0
        return activity.end

    def transcript(self) -> Transcript:
        return transcript(self.state.writers, self.seconds)

    def _next_chunk(self, state: StreamState) -> Chunk | None:
        chunk_frames = self.settings.chunk_frames
        most = chunk_frames
        if not self.settings.live and not state.activity:
            most = self.settings.wide_frames // chunk_frames * chunk_frames
        frames = state.frames_ready(chunk_frames)
        if frames < 1 or (frames < most and not state.audio.mel.ended):
            return None
        size = chunk_frames
        if most > chunk_frames and frames > 2 * chunk_frames:  # a short tail is not worth a wide step
            size = self.settings.wide_frames
        return state.chunker.cut(state.audio.mel, state.next_frame, min(frames, most, size), size)

    def _has_listener(self, state: StreamState) -> bool:
        if not self.settings.live or state.began is None:
            return False
        return is_at_speaking_pace(state.audio.samples_read / RATE, state.began)
