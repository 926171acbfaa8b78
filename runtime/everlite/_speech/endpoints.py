"""Finds where utterances start and end, from a detector's probabilities. Places are in samples at 16 kHz."""

from dataclasses import dataclass, replace

from everlite._speech.detector import FRAME

_ONSET = 3 * FRAME  # of voice in a row, so that a click starts nothing
_BREATH = 3 * FRAME  # of quiet, which ends an utterance that is nearly too long
_HYSTERESIS = 0.7  # a voice goes on until the probability falls to this share of the threshold


@dataclass(frozen=True)
class Rule:
    threshold: float
    padding: int  # before the voice
    pause: int
    longest: int

    def ends(self, length: int, quiet: int) -> bool:
        if length + FRAME > self.longest:
            return True
        if 3 * length > 2 * self.longest:
            return quiet >= min(self.pause, _BREATH)
        return quiet >= self.pause


@dataclass(frozen=True)
class Endpoints:
    rule: Rule
    position: int = 0  # the end of the last frame
    floor: int = 0  # the end of the last utterance
    start: int | None = None  # of the utterance that is going on
    voiced: int = 0  # how long the voice has lasted, if the last frame had one
    quiet: int = 0  # how long there has been none

    @property
    def earliest_start(self) -> int:
        """Of the next utterance, between two."""
        return max(self.floor, self.position - self.voiced - self.rule.padding)

    def after_frame(self, probability: float) -> "Endpoints":
        threshold = self.rule.threshold
        if self.voiced:
            threshold *= _HYSTERESIS
        position = self.position + FRAME
        if probability >= threshold:
            new = Endpoints(self.rule, position, self.floor, self.start, self.voiced + FRAME, 0)
        else:
            new = Endpoints(self.rule, position, self.floor, self.start, 0, self.quiet + FRAME)
        if new.start is None and new.voiced >= _ONSET:
            return replace(new, start=new.earliest_start)
        if new.start is not None and self.rule.ends(position - new.start, new.quiet):
            return replace(new, floor=position, start=None)
        return new

    def cut(self, position: int) -> "Endpoints":
        """Ends the utterance from outside, within the next frame."""
        return Endpoints(self.rule, self.position, floor=position)
