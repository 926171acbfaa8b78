"""Shortens the long silences in what a transducer hears, and keeps the recording's clock."""

from dataclasses import dataclass, field, replace

import numpy as np

from everlite._speech.detector import FRAME, Detector, DetectorState
from everlite.common.arrays import Array
from everlite.format.manifest import HOP, RATE, SUBSAMPLING

_THRESHOLD = 0.25  # low, since a missed voice loses words, and a false one only time
_KEPT_AFTER = 2 * RATE  # samples. A word is written up to 0.5 s late, and then waits up to 1.12 s for its chunk
_KEPT_BEFORE = RATE // 2
_ENCODER_FRAME = SUBSAMPLING * HOP  # only whole ones are skipped, so a token's frame is shifted exactly
_NOTHING = np.zeros(0, np.float32)


@dataclass(frozen=True)
class SilenceGate:
    """A detector's frame passes or is held by what came before it, so the way the audio was cut changes nothing."""

    detector: Detector
    state: DetectorState
    position: int = 0  # samples taken
    quiet: int = 0  # samples in the whole frames since the last voice
    passed: int = 0
    skipped: int = 0
    held: Array = field(default_factory=lambda: _NOTHING)  # the end of a long silence
    cuts: tuple[tuple[int, int], ...] = ()  # an encoder frame of what passed, and all the frames skipped before it

    def after(self, samples: Array) -> tuple["SilenceGate", Array]:
        """Also returns what the model should hear now."""
        state, probabilities = self.detector.run(self.state, samples)
        *frames, rest = np.split(samples, np.arange(FRAME - self.position % FRAME, len(samples) + 1, FRAME))
        gate = self
        heard = [_NOTHING]
        for frame, probability in zip(frames, probabilities.tolist(), strict=True):
            gate = gate._after_piece(frame, heard)._after_verdict(probability, heard)
        gate = gate._after_piece(rest, heard)
        return replace(gate, state=state, position=self.position + len(samples)), np.concatenate(heard)

    def recording_frame(self, frame: int) -> int:
        """Where an encoder frame of what passed lies in the recording."""
        return frame + max((skipped for first, skipped in self.cuts if first <= frame), default=0)

    def since(self, frame: int) -> "SilenceGate":
        """Without the cuts that only earlier frames need."""
        earlier = sum(first <= frame for first, _ in self.cuts)
        return replace(self, cuts=self.cuts[max(earlier - 1, 0) :])

    def _after_piece(self, piece: Array, heard: list[Array]) -> "SilenceGate":
        if self.quiet < _KEPT_AFTER:
            heard.append(piece)
            return replace(self, passed=self.passed + len(piece))
        held = np.concatenate([self.held, piece])
        skipped = max(0, len(held) - _KEPT_BEFORE) // _ENCODER_FRAME * _ENCODER_FRAME
        return replace(self, held=held[skipped:], skipped=self.skipped + skipped)

    def _after_verdict(self, probability: float, heard: list[Array]) -> "SilenceGate":
        if probability < _THRESHOLD:
            return replace(self, quiet=self.quiet + FRAME)
        if not len(self.held):
            return replace(self, quiet=0)
        heard.append(self.held)
        cut = -(-self.passed // _ENCODER_FRAME), self.skipped // _ENCODER_FRAME
        return replace(self, quiet=0, passed=self.passed + len(self.held), held=_NOTHING, cuts=(*self.cuts, cut))
