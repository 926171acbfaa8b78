"""What `SpeechModel` needs from each kind of speech model."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from everlite._engine.task import Runner, Task
from everlite._speech.activity import Activity
from everlite._speech.transcript import Transcript

_MAX_LEAD_SECONDS = 5  # of a live stream's audio over the clock


def is_at_speaking_pace(seconds: float, began: float) -> bool:
    """Audio that comes faster than it could be spoken has no listener waiting for each word."""
    return seconds < time.monotonic() - began + _MAX_LEAD_SECONDS


@dataclass(frozen=True)
class Request:
    """What a caller asks of one stream."""

    language: str | None
    activity: Activity | None
    rate: int
    live: bool
    prompt: str
    translate: bool
    skip_silence: bool


class AnyStep(Protocol):
    @property
    def tasks(self) -> Mapping[Any, Task[Any, Any]]: ...


class AnyRecording(Protocol):
    """One stream's place in its audio. Every change is one assignment to `state`, under the transcriber's lock."""

    state: Any  # immutable, with `text`, a Log of what `push` returns, and `after_push(blocks, activity, rate)`
    rate: int
    returned: int  # items of `state.text` that a caller has been given
    chunk_seconds: float  # of audio, from one live step to the next

    def plan(self) -> AnyStep | None:
        """The next step, if all of its audio has come. Changes nothing."""

    def commit(self, step: Any) -> None:
        """Once all its tasks have finished."""

    @property
    def can_read(self) -> bool: ...

    def read(self) -> None:
        """Resamples some of the audio that has been taken."""

    def end(self) -> None: ...

    @property
    def seconds(self) -> float: ...

    @property
    def activity_frames(self) -> int: ...

    def transcript(self) -> Transcript: ...


class Recogniser(Protocol):
    languages: list[str]
    lookahead: int
    takes_prompt: bool

    @property
    def runner(self) -> Runner[Any]:
        """Its `close` frees the graphs until the next step."""

    def recording(self, request: Request) -> AnyRecording:
        """Refuses what the model cannot do."""
