"""Live audio as utterances. Each has a stream of its own, so memory does not grow with the recording."""

import functools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from everlite._audio.resampling import START, Checkpoint, ResumableResampler
from everlite._audio.samples import checked_samples
from everlite._speech.detector import DetectorState
from everlite._speech.endpoints import Endpoints, Rule
from everlite._speech.model import SpeechModel
from everlite._speech.rttm import read_rttm
from everlite._speech.stream import SpeechStream
from everlite._speech.transcript import Span, Transcript
from everlite.common import checks
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.bundle import PathLike
from everlite.format.manifest import FRAME_SECONDS, RATE

_USUAL_THRESHOLD = 0.5
_MOST_PADDING_SECONDS = 10
_MOST_SECONDS = 30 * 24 * 3600  # of a pause or an utterance
_SHORTEST_WORD_PAUSE = RATE  # with no detector a pause is a time with no new word, and words come late and in chunks
_ACTIVITY_FRAME = round(FRAME_SECONDS * RATE)


@dataclass(frozen=True)
class Utterance:
    """As far as it has been heard. All times are seconds from the listener's first sample."""

    start: float
    end: float  # with the pause that ended it
    text: str
    new_text: str  # the end of `text` that no call has returned before
    transcript: Transcript | None  # None until the utterance is finished


@dataclass(frozen=True)
class _Turn:
    """An utterance that is not transcribed to its end. Places are in samples at 16 kHz."""

    first: int  # that its stream hears
    start: int | None  # `first`, or with no detector the place of the first word, once there is one
    end: int | None = None
    stream: SpeechStream | None = None
    returned: int | None = None  # characters of its text, once a caller has been told of it
    written: int = 0  # characters, when the stream had taken `last_word`; both only with no detector
    last_word: int = 0


@dataclass(frozen=True)
class _State:
    """Replaced whole, so after an interrupt at any line the next call does the work that is left."""

    held: Array  # samples that some stream may yet need
    position: int  # of their end
    checkpoint: Checkpoint
    detector: DetectorState | None
    endpoints: Endpoints
    turns: tuple[_Turn, ...] = ()  # only the last may have no end
    finished: tuple[Utterance, ...] = ()  # and not yet returned

    def samples(self, start: int, stop: int) -> Array:
        offset = self.position - len(self.held)
        return self.held[start - offset : stop - offset]

    def with_first(self, *turns: _Turn) -> "_State":
        return replace(self, turns=turns + self.turns[1:])


class Listener:
    """Cuts live audio into utterances at its pauses, and transcribes each. For one thread at a time.

    speakers: an RTTM file.
    pause: the seconds of quiet that end an utterance. With None, only `flush` does.
    threshold: the detector's probability from which a sound is speech.
    padding: the seconds before the voice that the model hears too.
    longest: the seconds at which an utterance is cut. In their last third, any breath ends it.
    skip_silence: if False, or if the bundle has no detector, the model hears everything, and a pause is a time with
        no new word, of a second at least.
    """

    def __init__(
        self,
        model: SpeechModel,
        language: str | None = None,
        speakers: PathLike | None = None,
        *,
        rate: int = RATE,
        prompt: str | None = None,
        translate: bool = False,
        skip_silence: bool = True,
        pause: float | None = 0.8,
        threshold: float = _USUAL_THRESHOLD,
        padding: float = 0.3,
        longest: float = 30,
    ) -> None:
        if not isinstance(model, SpeechModel):
            raise Error(f"a Listener needs a speech model, not {type(model).__name__}")
        rule = Rule(
            threshold=checks.number("threshold", threshold, 0, 1),
            padding=round(RATE * checks.number("padding", padding, 0, _MOST_PADDING_SECONDS)),
            pause=max(1, round(RATE * checks.number("pause", 0 if pause is None else pause, 0, _MOST_SECONDS))),
            longest=round(RATE * checks.number("longest", longest, 1, _MOST_SECONDS)),
        )
        self._activity = None
        names = None
        if speakers is not None:
            self._activity = read_rttm(checks.path("speakers", speakers), None)
            names = self._activity.names
        self._open = functools.partial(model.stream, language, names, prompt=prompt, translate=translate)
        if not skip_silence or threshold < _USUAL_THRESHOLD:  # a stream would skip the faint voices that this lets in
            self._open = functools.partial(self._open, skip_silence=False)
        self._open()  # refuses now what the model cannot do
        self._resample = ResumableResampler(rate)
        self._detector = None
        detector_state = None
        if model.detector and skip_silence and pause is not None:
            self._detector = model.detector
            detector_state = model.detector.initial
        self._by_words = self._detector is None and pause is not None
        self._state = _State(np.zeros(0, np.float32), 0, START, detector_state, Endpoints(rule))

    @property
    def seconds(self) -> float:
        """Of audio taken so far, less the few milliseconds that resampling holds back."""
        return self._state.position / RATE

    def push(self, samples: ArrayLike) -> list[Utterance]:
        """Takes mono samples. Returns, in order, each utterance that has begun, grown or finished."""
        self._state = self._after_taking(checked_samples(samples), last=False)
        return self._advance()

    def flush(self) -> list[Utterance]:
        """Ends the utterance that is going on, if there is one. More audio may follow."""
        state = self._after_taking(np.zeros(0, np.float32), last=True)
        turns = _ended(state.turns, state.position)
        self._state = replace(state, checkpoint=START, endpoints=state.endpoints.cut(state.position), turns=turns)
        return self._advance()

    def _after_taking(self, samples: Array, last: bool) -> _State:
        before = self._state
        samples, checkpoint = self._resample(before.checkpoint, samples, last)
        held = np.concatenate([before.held, samples])
        state = replace(before, held=held, position=before.position + len(samples), checkpoint=checkpoint)
        turns = state.turns
        if self._detector and state.detector:
            detector, probabilities = self._detector.run(state.detector, samples)
            endpoints = state.endpoints
            for probability in probabilities.tolist():
                start = endpoints.start
                endpoints = endpoints.after_frame(probability)
                if start is None and endpoints.start is not None:
                    turns += (_Turn(endpoints.start, endpoints.start),)
                elif start is not None and endpoints.start is None:
                    turns = _ended(turns, endpoints.position)
            return replace(state, detector=detector, endpoints=endpoints, turns=turns)
        if len(samples) and (not turns or turns[-1].end is not None):
            turns += (_Turn(before.position, None if self._by_words else before.position),)
        return replace(state, turns=turns)

    def _advance(self) -> list[Utterance]:
        while self._state.turns and self._step(self._state):
            pass
        state = self._state
        utterances = list(state.finished)
        needed = state.endpoints.earliest_start
        if state.turns or not self._detector:
            needed = state.position
        after = replace(state, held=state.samples(needed, state.position).copy(), finished=())
        for turn in state.turns:
            utterance = _utterance(turn, state.position, None)
            if utterance and (utterance.new_text or turn.returned is None):
                utterances.append(utterance)
                after = after.with_first(replace(turn, returned=len(utterance.text)))
        try:
            self._state = after
            return utterances
        except BaseException:  # this change is complete only when the caller has them
            self._state = state
            raise

    def _step(self, state: _State) -> bool:
        """Moves the first turn on. Returns False once it waits for more audio."""
        turn = state.turns[0]
        stream = turn.stream
        if not stream:
            self._state = state.with_first(replace(turn, stream=self._open()))
            return True
        taken = turn.first + round(stream.seconds * RATE)
        if turn.end is not None:
            if taken < turn.end:  # not a push, for which Whisper would run a partial pass
                samples = {stream.recording: state.samples(taken, turn.end)}
                stream.transcriber.take(samples, self._rows(turn, stream, turn.end))
            self._finish(state, turn, turn.end, stream.finish())
            return True
        stop = state.position
        if self._by_words:
            stop = min(stop, taken + _SHORTEST_WORD_PAUSE)
        stream.push(state.samples(taken, stop), self._rows(turn, stream, stop))
        if self._by_words:
            self._state = state.with_first(*_cut_by_words(turn, stream, stop, state.endpoints.rule))
        return stop < state.position or self._state.turns[0].end is not None

    def _finish(self, state: _State, turn: _Turn, end: int, transcript: Transcript) -> None:
        if turn.start is None and transcript.words:
            turn = replace(turn, start=_first_word(turn, transcript))
        utterance = _utterance(turn, end, _shifted(transcript, turn.first / RATE))
        finished = state.finished
        if utterance:
            finished += (utterance,)
        self._state = replace(state, turns=state.turns[1:], finished=finished)

    def _rows(self, turn: _Turn, stream: SpeechStream, stop: int) -> Array | None:
        """The speakers' activity that the stream needs to hear up to `stop`."""
        if self._activity is None:
            return None
        first = round(turn.first / _ACTIVITY_FRAME) + stream.activity_frames
        count = max(0, stop // _ACTIVITY_FRAME + 1 - first)
        known = self._activity.rows[first : first + count]
        return np.pad(known, [(0, count - len(known)), (0, 0)])


def _ended(turns: tuple[_Turn, ...], end: int) -> tuple[_Turn, ...]:
    if not turns or turns[-1].end is not None:
        return turns
    return (*turns[:-1], replace(turns[-1], end=end))


def _text(turn: _Turn) -> str:
    """All that its stream's pushes have returned, or would have but for an interrupt."""
    assert turn.stream
    return "".join(turn.stream.recording.state.text.items()).lstrip()


def _first_word(turn: _Turn, transcript: Transcript) -> int:
    return turn.first + round(min((word.start for word in transcript.words), default=0) * RATE)


def _cut_by_words(turn: _Turn, stream: SpeechStream, taken: int, rule: Rule) -> list[_Turn]:
    """The turn as it is once its stream has heard up to `taken`, and the next if it ends there."""
    written = len(_text(turn))
    if not written:
        return [turn]
    if written > turn.written:
        turn = replace(turn, written=written, last_word=taken)
    start = turn.start
    if start is None:
        start = _first_word(turn, stream.transcript)
    pause = max(rule.pause, _SHORTEST_WORD_PAUSE) + stream.chunk_seconds * RATE
    if taken - turn.last_word >= pause or taken - start >= rule.longest:
        return [replace(turn, start=start, end=taken), _Turn(taken, None)]
    return [replace(turn, start=start)]


def _utterance(turn: _Turn, end: int, transcript: Transcript | None) -> Utterance | None:
    if turn.start is None:
        return None
    text = _text(turn)
    return Utterance(turn.start / RATE, end / RATE, text, text[turn.returned :], transcript)


def _shifted(transcript: Transcript, seconds: float) -> Transcript:
    def later(time: float) -> float:
        return round(time + seconds, 3)

    def moved(spans: list[Span]) -> list[Span]:
        return [replace(span, start=later(span.start), end=later(span.end)) for span in spans]

    return replace(
        transcript,
        times=[later(time) for time in transcript.times],
        words=moved(transcript.words),
        segments=moved(transcript.segments),
        seconds=later(transcript.seconds),
    )
