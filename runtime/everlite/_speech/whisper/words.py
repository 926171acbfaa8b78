"""A window's tokens become words, on the stream's clock."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from everlite._speech.detector import FRAME
from everlite._speech.transcript import UNSPACED
from everlite._speech.whisper.clips import SPEECH, Clip
from everlite._speech.whisper.task import Heard
from everlite.format.seq2seq import FRAME_SAMPLES
from everlite.text.tokenizer import Tokenizer

_MOST_CHARACTER_TOKENS = 4  # a character has up to four bytes, each of which may be a token
_MOST_TOKEN_FRAMES = 40  # 1.3 s
_FAINT_SPEECH = 0.2  # a probability
_LEAST_PAUSE_FRAMES = 8


@dataclass(frozen=True)
class Word:
    text: str  # with the space before it, and its punctuation
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    times: tuple[float, ...]  # at which each token starts
    end: float


def _pieces(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[tuple[int, str]]:
    """The runs of tokens that spell whole characters, each as its first index and its text."""
    pieces = []
    start = 0
    for stop in range(1, len(tokens) + 1):
        text = tokenizer.decode_ids(list(tokens[start:stop]))
        if not text.endswith("\ufffd") or stop - start == 2 * _MOST_CHARACTER_TOKENS or stop == len(tokens):
            pieces.append((start, text))
            start = stop
    return pieces


def _spoken(clip: Clip, start: int, stop: int) -> tuple[int, int]:
    """The path has to give each pause to some word, so a word keeps only its longest stretch of speech. In samples."""
    first = start // FRAME
    frames = first + np.flatnonzero(clip.probabilities[first : stop // FRAME + 1] >= _FAINT_SPEECH)
    if not len(frames):
        return start, stop
    longest = max(np.split(frames, np.flatnonzero(np.diff(frames) > _LEAST_PAUSE_FRAMES) + 1), key=len)
    return max(start, int(longest[0]) * FRAME), min(stop, (int(longest[-1]) + 1) * FRAME)


def _edges(clip: Clip, heard: Heard) -> list[int]:
    """The sample at which each token starts, and then the end token."""
    return [min(frame * FRAME_SAMPLES, len(clip.samples)) for frame in heard.frames or ()]


def skipped_speech(clip: Clip, heard: Heard) -> tuple[int, int] | None:
    """The first frames of the clip that have much speech and only one token, which therefore cannot spell it."""
    edges = [sample // FRAME for sample in _edges(clip, heard)]
    for start, stop in itertools.pairwise([*edges, len(clip)]):
        if (clip.probabilities[start:stop] >= SPEECH).sum() > _MOST_TOKEN_FRAMES:
            return start, stop
    return None


def words_of(tokenizer: Tokenizer, clip: Clip, heard: Heard, end_token: int) -> list[Word]:
    places = [index for index, token in enumerate(heard.tokens) if token < end_token]  # of the text, among timestamps
    tokens = [heard.tokens[index] for index in places]
    logprobs = [heard.logprobs[index] for index in places]
    edges = _edges(clip, heard)
    samples = [edges[index] for index in places]
    pieces = _pieces(tokenizer, tokens)
    bounds = [*(index for index, _ in pieces), len(tokens)]
    groups: list[list[int]] = []  # of pieces
    for at, (_, text) in enumerate(pieces):
        starts_word = bool(text[:1].isspace() or UNSPACED.match(text))
        if not groups or (starts_word and any(pieces[earlier][1].strip() for earlier in groups[-1])):
            groups.append([])
        groups[-1].append(at)

    words = []
    for group in groups:
        own = slice(bounds[group[0]], bounds[group[-1] + 1])
        said = [at for at in group if any(map(str.isalnum, pieces[at][1]))] or group
        start, stop = _spoken(clip, samples[bounds[said[0]]], edges[places[bounds[said[-1] + 1] - 1] + 1])
        last = max(start, stop - 1)  # the sample at `stop` may come after a silence that was left out
        starts = [start, *(min(max(sample, start), last) for sample in samples[own][1:])]
        times = tuple(round(clip.stream_seconds(sample), 2) for sample in starts)
        text = "".join(pieces[at][1] for at in group)
        words.append(Word(text, tuple(tokens[own]), tuple(logprobs[own]), times, round(clip.stream_seconds(last), 2)))
    return words
