"""One recording, as it arrives."""

from numpy.typing import ArrayLike

from everlite._audio.samples import checked_samples
from everlite._speech.activity import checked_rows
from everlite._speech.recogniser import AnyRecording
from everlite._speech.transcriber import Transcriber
from everlite._speech.transcript import Transcript


class SpeechStream:
    """Get one from `SpeechModel.stream`. Streams that are pushed at the same time share their steps.

    After a call that fails or is interrupted, the next one does the work that is left, and returns its text too.
    """

    def __init__(self, transcriber: Transcriber, recording: AnyRecording) -> None:
        # These two are for `SpeechModel.push`, and are not public.
        self.transcriber = transcriber
        self.recording = recording
        self.chunk_seconds = recording.chunk_seconds

    def push(self, samples: ArrayLike, activity: ArrayLike | None = None) -> str:
        """Takes mono samples, runs the chunks that they complete, and returns the new text.

        activity: the next rows of [frames of 80 ms, speakers], each the chance that the speaker is talking. A chunk
        waits for both its samples and its activity.

        If it raises, it has taken all of its input or none: `seconds` and `activity_frames` tell which.
        """
        checked = checked_samples(samples)
        rows = None
        if activity is not None:
            rows = checked_rows(activity)
        self.transcriber.take({self.recording: checked}, rows)
        return self._advance()

    def flush(self) -> str:
        """Ends the audio, and returns the text that `push` has not."""
        self.transcriber.end(self.recording)
        return self._advance()

    def finish(self) -> Transcript:
        """Ends the audio, and returns the whole transcript."""
        self.flush()
        return self.transcript

    @property
    def transcript(self) -> Transcript:
        """So far."""
        return self.recording.transcript()

    @property
    def seconds(self) -> float:
        """Of audio taken so far."""
        return self.recording.seconds

    @property
    def activity_frames(self) -> int:
        """Rows of activity taken so far."""
        return self.recording.activity_frames

    def _advance(self) -> str:
        self.transcriber.advance([self.recording])
        return self.transcriber.new_text({self: self.recording})[self]
