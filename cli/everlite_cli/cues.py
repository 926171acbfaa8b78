"""Cuts a transcript's segments into subtitles of at most two lines of 42 characters, and 7 seconds."""

import collections
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

import everlite

LINE_CHARACTERS = 42
LONGEST_SECONDS = 7
_SHORTEST_SECONDS = 1.0  # one word would otherwise flash by
_LONGEST_NAME = 20  # characters; the middle of a longer one is left out
_SENTENCE_ENDS = tuple(".?!\u3002\uff01\uff1f")
_CLAUSE_ENDS = (*_SENTENCE_ENDS, *",;:\u3001\uff0c")
_JOINED_PAUSE_SECONDS = 0.9
_MOST_JOINED_CHARACTERS = 400
_CLAUSE_BONUS = 0.15  # a break after a clause is worth being this share of the text from its middle
_PAUSE_BONUS = 0.3  # and one in a pause this share, for each second


@dataclass(frozen=True)
class Cue:
    start: float
    end: float
    lines: list[str]  # the first leaves room for the speaker's `label`
    speaker: str | None


def label(speaker: str | None) -> str:
    if not speaker:
        return ""
    name = " ".join(speaker.split())
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}\u2026{name[-_LONGEST_NAME // 2 + 1 :]}"
    return f"{name}: "


def srt_escaped(text: str) -> str:
    """SRT has no escapes, so an invisible joiner breaks what players would read as a tag or a time."""
    return text.replace("<", "<\u2060").replace("{\\", "{\u2060\\").replace("-->", "--\u2060>")


def _fits(line: str) -> bool:
    return len(srt_escaped(line)) <= LINE_CHARACTERS


class _Segment:
    """Its text, with a time for each character. Places are indices of the text."""

    def __init__(self, segment: everlite.Span, words: collections.deque[everlite.Span]) -> None:
        """Takes its own from the front of `words`. Text that has none shares the rest of the segment's time evenly."""
        self.text = " ".join(segment.text.split())
        self._speaker = segment.speaker
        self._label = label(segment.speaker)
        self._starts: list[float] = []
        self._ends: list[float] = []
        self._word_starts: set[int] = set()
        while words and self.text[len(self._starts) :].lstrip().startswith(words[0].text.strip()):
            word = words.popleft()
            self._time(self.text.index(word.text.strip(), len(self._starts)) + len(word.text.strip()), word)
        self._time(len(self.text), replace(segment, start=max([segment.start, *self._ends[-1:]])))

    def _time(self, stop: int, span: everlite.Span) -> None:
        self._word_starts.add(len(self._starts))
        edges = np.linspace(span.start, max(span.start, span.end), stop - len(self._starts) + 1).tolist()
        self._starts += edges[:-1]
        self._ends += edges[1:]

    def cues(self, first: int, stop: int) -> Iterator[Cue]:
        """Halves the text until each part fits, which leaves no word alone at the end."""
        breaks = self._breaks(first, stop)
        lines = self._lines(first, stop, breaks)
        start = self._starts[first]
        end = max(start, self._ends[stop - 1])
        if lines and (end - start <= LONGEST_SECONDS or not breaks):
            yield Cue(start, min(end, start + LONGEST_SECONDS), lines, self._speaker)
            return
        middle = min(breaks, default=(first + stop) // 2, key=lambda place: self._cost(first, place, stop))
        yield from self.cues(first, middle)
        yield from self.cues(middle, stop)

    def _lines(self, first: int, stop: int, breaks: list[int]) -> list[str] | None:
        """None if two are too few."""
        if stop - first > 2 * LINE_CHARACTERS + 2:  # a space before each is not shown
            return None
        whole = self.text[first:stop].strip()
        if _fits(self._label + whole):
            return [whole]
        for place in sorted(breaks, key=lambda place: self._cost(first - len(self._label), place, stop)):
            lines = [self.text[first:place].strip(), self.text[place:stop].strip()]
            if _fits(self._label + lines[0]) and _fits(lines[1]):
                return lines
        return None

    def _breaks(self, first: int, stop: int) -> list[int]:
        """Before each space, and between the words of an unspaced script. A word breaks only if no line can hold it."""
        places = []
        for place in range(first + 1, stop):
            character = self.text[place]
            if character == " ":
                places.append(place)
            elif self.text[place - 1] == " " or character in _CLAUSE_ENDS or unicodedata.category(character)[0] == "M":
                continue
            elif place in self._word_starts or not _fits(self._label + self._word_at(place)):
                places.append(place)
        return places

    def _word_at(self, place: int) -> str:
        """As much of it as tells whether it fits a line."""
        start = place
        while start > max(0, place - LINE_CHARACTERS) and not self._is_boundary(start):
            start -= 1
        stop = place + 1
        while stop < min(len(self.text), place + LINE_CHARACTERS + 1) and not self._is_boundary(stop):
            stop += 1
        return self.text[start:stop].strip()

    def _is_boundary(self, place: int) -> bool:
        return place in self._word_starts or self.text[place] == " "

    def _cost(self, first: int, place: int, stop: int) -> float:
        cost = abs((place - first) / (stop - first) - 0.5)
        if self.text[place - 1] in _CLAUSE_ENDS:
            cost -= _CLAUSE_BONUS
        return cost - _PAUSE_BONUS * max(0, self._starts[place] - self._ends[place - 1])


def _sentences(segments: list[everlite.Span]) -> list[everlite.Span]:
    """Joins the segments that were cut only for their length, since a clause is a better place."""
    joined = segments[:1]
    for segment in segments[1:]:
        before = joined[-1]
        goes_on = before.speaker == segment.speaker and not before.text.endswith(_SENTENCE_ENDS)
        is_near = segment.start - before.end < _JOINED_PAUSE_SECONDS
        if goes_on and is_near and " " in before.text and len(before.text) < _MOST_JOINED_CHARACTERS:
            joined[-1] = replace(before, text=f"{before.text} {segment.text}", end=segment.end)
        else:
            joined.append(segment)
    return joined


def cues(transcript: everlite.Transcript) -> list[Cue]:
    words: dict[str | None, collections.deque[everlite.Span]] = collections.defaultdict(collections.deque)
    for word in transcript.words:
        words[word.speaker].append(word)
    found: list[Cue] = []
    for span in _sentences(transcript.segments):
        segment = _Segment(span, words[span.speaker])
        if segment.text:
            found += segment.cues(0, len(segment.text))
    found.sort(key=lambda cue: cue.start)
    latest_ends = [*(cue.start for cue in found[1:]), transcript.seconds]
    return [
        replace(cue, end=max(cue.end, min(cue.start + _SHORTEST_SECONDS, latest)))
        for cue, latest in zip(found, latest_ends, strict=False)
    ]
