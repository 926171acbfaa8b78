"""Samples on their way from a caller to log-mel frames."""

from dataclasses import dataclass, replace

import numpy as np

from everlite._audio.resampling import START, Checkpoint, ResumableResampler
from everlite._speech.mel import LogMel
from everlite._speech.silences import SilenceGate
from everlite.common.arrays import Array
from everlite.format.manifest import HOP, RATE

BLOCK = 4 * RATE  # samples that are resampled at once, which bounds the work between two steps
TRAILING_SILENCE = 7680  # samples, 0.48 s. A model writes a word a little after its end, so it must hear past that


def copied_blocks(samples: Array) -> tuple[Array, ...]:
    """A caller may reuse its buffer as soon as its call ends, in whatever way."""
    return tuple(samples[start : start + BLOCK].copy() for start in range(0, len(samples), BLOCK))


@dataclass(frozen=True)
class FrontEnd:
    mel: LogMel
    gate: SilenceGate | None = None  # with one, `mel` has only what passes it
    unread: tuple[Array, ...] = ()  # blocks that are taken, and not yet resampled
    taken: int = 0  # samples in all, at the stream's own rate
    checkpoint: Checkpoint = START
    ended: bool = False  # no more will be taken; `mel` ends once the rest is read
    length: int | None = None  # samples at 16 kHz, without the trailing silence; known when `mel` ends

    def extended(self, blocks: tuple[Array, ...]) -> "FrontEnd":
        return replace(self, unread=self.unread + blocks, taken=self.taken + sum(map(len, blocks)))

    @property
    def can_read(self) -> bool:
        return bool(self.unread) or self.ended != self.mel.ended

    @property
    def samples_read(self) -> int:
        """At 16 kHz, with the skipped ones."""
        if self.gate:
            return self.gate.position
        return self.mel.samples

    def after_reading(self, resample: ResumableResampler) -> "FrontEnd":
        """With one more block in `mel`, or the end of the audio."""
        if self.unread:
            samples, checkpoint = resample(self.checkpoint, self.unread[0])
            return replace(self._after_hearing(samples), unread=self.unread[1:], checkpoint=checkpoint)
        samples, checkpoint = resample(self.checkpoint, np.zeros(0, np.float32), last=True)
        whole = self._after_hearing(samples)
        mel = whole.mel
        if mel.samples >= HOP:  # less has no frame, and silence alone is not worth a step
            mel = mel.extended(np.zeros(TRAILING_SILENCE, np.float32))
        return replace(whole, mel=replace(mel, ended=True), checkpoint=checkpoint, length=whole.samples_read)

    def _after_hearing(self, samples: Array) -> "FrontEnd":
        gate = self.gate
        if gate:
            gate, samples = gate.after(samples)
        return replace(self, mel=self.mel.extended(samples), gate=gate)
