"""Tokens with their frames become words, segments and text."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from everlite._speech.writer import Writer
from everlite.format.manifest import FRAME_SECONDS

UNSPACED = re.compile("[\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # Thai to Chinese: a token is a word
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")
_PAUSE_SECONDS = 1.0
_LONGEST_SEGMENT = 84  # characters: two lines of a subtitle


@dataclass(frozen=True)
class Span:
    """A word or a segment. A transducer's seconds tell when it wrote it, which is a little after it was said."""

    text: str
    start: float
    end: float
    speaker: str | None = None


@dataclass(frozen=True)
class Transcript:
    text: str  # with speakers, a line for each segment, after the speaker's name
    tokens: list[int]
    times: list[float]  # of each token
    words: list[Span]
    segments: list[Span]
    seconds: float  # of audio
    language: str | None  # the last that the model named
    logprobs: list[float] = field(default_factory=list)  # of each token; a transducer gives none


class _Group(NamedTuple):
    """A word, in frames."""

    text: str  # with the space before it
    first: int
    last: int

    def joined(self, text: str, last: int) -> "_Group":
        return _Group(self.text + text, self.first, last)


def _seconds(frame: int) -> float:
    return round(frame * FRAME_SECONDS, 2)


def _start(frame: int, seconds: float) -> float:
    """What is written in the silence after `seconds` of audio counts as written on the audio's last frame."""
    last = math.ceil(round(seconds / FRAME_SECONDS, 6)) - 1
    return _seconds(min(frame, last))


def _words(pieces: list[tuple[str, int]]) -> list[_Group]:
    words: list[_Group] = []
    for text, frame in pieces:
        if not words or text.startswith(" ") or UNSPACED.match(text):
            words.append(_Group(text, frame, frame))
        else:
            words[-1] = words[-1].joined(text, frame)
    return words


def segments_of(words: list[Span]) -> list[Span]:
    """Each word's text has the space before it. A segment ends with a sentence, at a pause, or when it is long."""
    segments = words[:1]
    for word in words[1:]:
        segment = segments[-1]
        paused = round(word.start - segment.end, 2) >= _PAUSE_SECONDS
        if paused or segment.text.endswith(_SENTENCE_ENDS) or len(segment.text + word.text) > _LONGEST_SEGMENT:
            segments.append(word)
        else:
            segments[-1] = replace(segment, text=segment.text + word.text, end=word.end)
    return [replace(segment, text=segment.text.strip()) for segment in segments]


def _span(group: _Group, speaker: str | None, seconds: float) -> Span:
    end = min(_seconds(group.last + 1), seconds)
    return Span(group.text, _start(group.first, seconds), end, speaker)


def transcript(writers: Mapping[str | None, Writer], seconds: float) -> Transcript:
    """`writers` are by speaker."""
    timed_tokens = []
    words = []
    segments = []
    language = None
    for speaker, writer in writers.items():
        spans = [_span(word, speaker, seconds) for word in _words(writer.pieces.items())]
        timed_tokens += writer.tokens.items()
        words += [replace(span, text=span.text.strip()) for span in spans]
        segments += segments_of(spans)
        language = language or writer.language
    timed_tokens.sort(key=lambda pair: pair[1])
    words.sort(key=lambda span: span.start)
    segments.sort(key=lambda span: span.start)
    if None in writers:
        text = "".join(piece for piece, _ in writers[None].pieces.items())
    else:
        text = "\n".join(f"{segment.speaker}: {segment.text}" for segment in segments)
    tokens = [token for token, _ in timed_tokens]
    times = [_start(frame, seconds) for _, frame in timed_tokens]
    return Transcript(text, tokens, times, words, segments, seconds, language)
