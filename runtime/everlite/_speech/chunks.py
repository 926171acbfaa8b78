"""Cuts log-mel frames into the encoder's chunks.

Encoder frame k depends on mel frames 8k - 14 to 8k, so a chunk brings the seven before its own, and the subsampling
needs no cache.
"""

from dataclasses import dataclass

import numpy as np

from everlite._speech.mel import FLOOR, LogMel
from everlite.common.arrays import Array
from everlite.format.manifest import MEL_CONTEXT, SUBSAMPLING

_STRIDES = (4, 2)  # rows to an encoder frame, in the inputs of the second and the third convolution


@dataclass(frozen=True)
class Chunk:
    first: int  # encoder frame, in wall time
    frames: int  # that count; the graph's others are padding
    mels: Array  # [8 * size + 7, bins]
    masks: list[Array]  # for the inputs of the second and third convolution: 1 inside the audio, 0 outside it

    @property
    def size(self) -> int:
        return len(self.mels) // SUBSAMPLING

    def of_speaker(self, active: Array) -> "Chunk":
        """active: bool [size]. As in NeMo, masked values become 0, all context is masked, and padding is silence."""
        mask = np.concatenate([np.zeros(MEL_CONTEXT, bool), active.repeat(SUBSAMPLING)])
        mels = np.where(self.mels == 0, np.float32(np.log(FLOOR)), self.mels * mask[:, None])
        beyond_the_end = np.argmax(self.mels[::-1].any(axis=1))
        mels[len(mels) - beyond_the_end :] = 0
        return Chunk(self.first, self.frames, mels, self.masks)


@dataclass(frozen=True)
class Chunker:
    pad: int  # mel frames put before the audio
    drop: int  # encoder frames then dropped

    def available(self, mel: LogMel, first: int, chunk: int) -> int:
        """Encoder frames from `first` on that could be computed now: whole chunks, or once the audio has ended, all."""
        if not mel.ended:
            frames = (mel.frames + self.pad + SUBSAMPLING - 1) // SUBSAMPLING - self.drop
            return max(0, frames - first) // chunk * chunk
        whole_chunks, rest = divmod(mel.frames, chunk * SUBSAMPLING)
        if self.drop and rest < SUBSAMPLING:  # NeMo drops so short a last chunk
            return whole_chunks * chunk - first
        if not mel.frames:
            return 0
        return max(0, self._lengths(mel)[-1] - self.drop - first)

    def first_mel_frame(self, first: int) -> int:
        """Of the chunk that starts at that encoder frame."""
        return SUBSAMPLING * (first + self.drop) - 2 * MEL_CONTEXT - self.pad

    def cut(self, mel: LogMel, first: int, frames: int, size: int) -> Chunk:
        """That many frames, padded to `size`."""
        mels = mel.read(self.first_mel_frame(first), SUBSAMPLING * size + MEL_CONTEXT)
        start = first + self.drop
        masks = []
        for stride, length in zip(_STRIDES, self._lengths(mel), strict=False):
            rows = np.arange(stride * start - 2 * (stride - 1), stride * (start + size - 1) + 1)
            masks.append((rows >= 0) & (rows < length))
        return Chunk(first, frames, mels, masks)

    def _lengths(self, mel: LogMel) -> list[int]:
        """After each convolution."""
        lengths = [mel.frames + self.pad]
        for _ in range(3):
            lengths.append(lengths[-1] // 2 + 1)
        return lengths[1:]


PLAIN = Chunker(pad=0, drop=0)
PAD_AND_DROP = Chunker(pad=9, drop=2)  # NeMo's layout for speakers
