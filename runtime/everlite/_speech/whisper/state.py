"""Everything that a Whisper stream has taken, heard and written, as one record that is replaced whole."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from everlite._audio.resampling import START, Checkpoint
from everlite._speech.log import Log
from everlite._speech.transcript import UNSPACED
from everlite._speech.whisper.clips import Clip, Cutter
from everlite._speech.whisper.words import Word
from everlite.common.arrays import Array
from everlite.common.errors import Error


def _text(words: Sequence[Word]) -> str:
    return "".join(word.text for word in words)


@dataclass(frozen=True)
class Window:
    clip: Clip
    words: Sequence[Word] | None = None  # once it has been heard
    splits: int = 0  # that made it from a longer one


@dataclass(frozen=True)
class WhisperState:
    cutter: Cutter
    began: float | None = None  # the clock at the first push
    unread: tuple[Array, ...] = ()  # blocks that are taken, and not yet resampled
    taken: int = 0  # samples in all, at the stream's own rate
    checkpoint: Checkpoint = START
    ended: bool = False  # no more will be taken
    drained: bool = False  # and all of it is in windows
    windows: tuple[Window, ...] = ()  # complete clips whose words are not yet in `words`
    language: str | None = None
    words: Log[Word] = field(default_factory=lambda: Log([]))
    text: Log[str] = field(default_factory=lambda: Log([]))  # as `push` returns it
    # Of live audio that is in no finished window:
    agreed: Sequence[Word] = ()  # already in `text`
    guessed: Sequence[Word] = ()  # all the words of the last pass
    passed: int = 0  # frames that the last pass had
    steps: int = 0  # committed so far

    def after_push(self, blocks: tuple[Array, ...], rows: Array | None, rate: int) -> "WhisperState":
        if self.ended:
            raise Error("this stream is finished; start another")
        if rows is not None:
            raise Error("a Whisper model takes no speakers' activity; a Nemotron model does")
        taken = self.taken + sum(map(len, blocks))
        return replace(self, unread=self.unread + blocks, taken=taken, began=self.began or time.monotonic())

    def after_pass(self, words: Sequence[Word], frames: int) -> "WhisperState":
        """A word is let out once two passes agree on it, and on all before it, and the later has gone past it."""
        count = len(self.agreed)
        while count < min(len(words) - 1, len(self.guessed)) and words[count].tokens == self.guessed[count].tokens:
            count += 1
        state = replace(self, guessed=words, passed=frames)
        if count == len(self.agreed):
            return state
        return replace(state, agreed=words[:count], text=self._text_with(self.agreed, words[:count]))

    def after_windows(self) -> "WhisperState":
        """With the words of the first windows written, as far as those have been heard."""
        state = self
        while state.windows and state.windows[0].words is not None:
            words = state.windows[0].words
            state = replace(
                state,
                windows=state.windows[1:],
                text=state._text_with(state.agreed[: len(words)], words),
                words=state.words.extended(words),
                agreed=state.agreed[len(words) :],
                guessed=(),
                passed=0,
            )
        return state

    def _text_with(self, written: Sequence[Word], words: Sequence[Word]) -> Log[str]:
        """`words` start with the tokens of `written`."""
        new = _text(words)[len(_text(written)) :]
        if not self.text.length:
            new = new.lstrip()
        return self.text.extended([new] if new else [])


def spaced(words: list[Word]) -> list[Word]:
    """A window's first word needs a space after the window before, if its script has spaces."""
    if not words or words[0].text[:1].isspace() or UNSPACED.match(words[0].text):
        return words
    return [replace(words[0], text=" " + words[0].text), *words[1:]]
