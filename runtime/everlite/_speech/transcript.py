"""Tokens with their frames become words, segments and text."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from everlite.format.manifest import FRAME_SECONDS
from everlite.text.stream import Detokenizer
from everlite.text.tokenizer import Tokenizer

_TAG = re.compile(r"\s*<([a-z]{2,3}-[A-Za-z]{2,4})>")
_UNSPACED = re.compile("[\u0e00-\u0eff\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # Thai to Chinese: a token is a word
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")
_PAUSE_SECONDS, _LONGEST_SEGMENT = 1.0, 84  # characters: two lines of a subtitle


@dataclass(frozen=True)
class Span:
    """A word or a segment. Its seconds tell when the model wrote it, which is a little after it was said."""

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


def _seconds(frame: int) -> float:
    return round(frame * FRAME_SECONDS, 2)


class Writer:
    """The text of one voice."""

    def __init__(self, tokenizer: Tokenizer, anchor: list[int]) -> None:
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer.decode_ids, anchor, continues=True)
        self.tokens: list[tuple[int, int]] = []  # frame and token
        self.words: list[tuple[str, int, int]] = []  # each with the space before it, and its first and last frame
        self.language: str | None = None
        self._space = False

    def add(self, token: int, frame: int) -> str:
        """Returns the new text."""
        self.tokens.append((frame, token))
        if tag := _TAG.fullmatch(self._tokenizer.decode_ids([token], skip_special_tokens=False)):
            self.language = tag[1]
            return ""
        new = ""
        for part in re.findall(r"\s+|\S+", self._detokenizer.push(token)):
            if part.isspace():
                self._space = True
                continue
            part, self._space = " " * (self._space and bool(self.words)) + part, False
            if not self.words or part[0] == " " or _UNSPACED.match(part):
                self.words.append((part, frame, frame))
            else:
                self.words[-1] = self.words[-1][0] + part, self.words[-1][1], frame
            new += part
        return new


def _start(frame: int, seconds: float) -> float:
    """What is written in the silence after `seconds` of audio counts as written on the audio's last frame."""
    last = math.ceil(round(seconds / FRAME_SECONDS, 6)) - 1
    return _seconds(min(frame, last))


def _spans(groups: list[tuple[str, int, int]], speaker: str | None, seconds: float) -> list[Span]:
    return [
        Span(text.strip(), _start(first, seconds), min(_seconds(last + 1), seconds), speaker)
        for text, first, last in groups
    ]


def _segments(words: list[tuple[str, int, int]]) -> list[tuple[str, int, int]]:
    segments = words[:1]
    for word, first, last in words[1:]:
        text, start, end = segments[-1]
        paused = _seconds(first - end - 1) >= _PAUSE_SECONDS
        if paused or text.endswith(_SENTENCE_ENDS) or len(text + word) > _LONGEST_SEGMENT:
            segments.append((word, first, last))
        else:
            segments[-1] = text + word, start, last
    return segments


def transcript(writers: Mapping[str | None, Writer], seconds: float) -> Transcript:
    """`writers` are by speaker."""
    tokens = sorted((pair for writer in writers.values() for pair in writer.tokens), key=lambda pair: pair[0])
    words = sorted((s for name, w in writers.items() for s in _spans(w.words, name, seconds)), key=lambda s: s.start)
    segments = sorted(
        (s for name, w in writers.items() for s in _spans(_segments(w.words), name, seconds)), key=lambda s: s.start
    )
    if None in writers:
        text = "".join(word for word, _, _ in writers[None].words)
    else:
        text = "\n".join(f"{segment.speaker}: {segment.text}" for segment in segments)
    language = next((writer.language for writer in writers.values() if writer.language), None)
    times = [_start(frame, seconds) for frame, _ in tokens]
    return Transcript(text, [token for _, token in tokens], times, words, segments, seconds, language)
