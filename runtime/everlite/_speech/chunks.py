"""Cuts log-mel frames into the encoder's chunks.

Encoder frame k depends on mel frames 8k - 14 to 8k, so a chunk brings the seven before its own, and the subsampling
needs no cache.
"""

from dataclasses import dataclass

import numpy as np

from everlite._speech.mel import FLOOR, LogMel
from everlite.common.arrays import Array
from everlite.format.manifest import MEL_CONTEXT, SUBSAMPLING

_PAD, _DROP = 9, 2  # NeMo's pad-and-drop layout: mel frames put before the audio, and encoder frames then dropped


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
        mels[len(mels) - np.argmax(self.mels[::-1].any(axis=1)) :] = 0  # beyond the audio's end
        return Chunk(self.first, self.frames, mels, self.masks)


class Chunker:
    def __init__(self, mel: LogMel, pad_and_drop: bool) -> None:
        self._mel, self.next_frame = mel, 0
        self._pad, self._drop = (_PAD, _DROP) if pad_and_drop else (0, 0)

    def available(self, chunk: int) -> int:
        """Encoder frames that could be computed now: whole chunks, or once the audio has ended, all."""
        mels = self._mel.frames
        if not self._mel.ended:
            frames = (mels + self._pad + SUBSAMPLING - 1) // SUBSAMPLING - self._drop
            return max(0, frames - self.next_frame) // chunk * chunk
        if self._drop and mels % (chunk * SUBSAMPLING) < SUBSAMPLING:  # NeMo drops so short a last chunk
            return mels // (chunk * SUBSAMPLING) * chunk - self.next_frame
        return max(0, self._lengths()[-1] - self._drop - self.next_frame) if mels else 0

    def _lengths(self) -> list[int]:
        """After each convolution."""
        lengths = [self._mel.frames + self._pad]
        for _ in range(3):
            lengths.append(lengths[-1] // 2 + 1)
        return lengths[1:]

    def take(self, frames: int, size: int) -> Chunk:
        """The next `frames`, padded to `size`."""
        first, at = self.next_frame, self.next_frame + self._drop
        mels = self._mel.read(SUBSAMPLING * at - 2 * MEL_CONTEXT - self._pad, SUBSAMPLING * size + MEL_CONTEXT)
        masks = []
        for stride, length in zip((4, 2), self._lengths(), strict=False):
            rows = np.arange(stride * at - 2 * (stride - 1), stride * (at + size - 1) + 1)
            masks.append((rows >= 0) & (rows < length))
        self.next_frame += frames
        return Chunk(first, frames, mels, masks)
