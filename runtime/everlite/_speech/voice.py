"""The model's state for one stream, or for one speaker in it. A step makes a new one, and never changes the old."""

from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite.format.manifest import SpeechManifest
from everlite.format.states import KVSpec


@dataclass(frozen=True)
class KVWindow:
    """A sliding KV cache, as the blocks that its steps made. The next one shares them, so no step copies it."""

    spec: KVSpec
    blocks: tuple[Array, ...] = ()  # oldest first; each is [keys of all layers then values, heads, frames, head size]
    length: int = 0  # frames in all the blocks; the oldest may reach past the window

    def extended(self, rows: Array) -> "KVWindow":
        """rows: [frames, keys of all layers then values, heads, head size]."""
        assert self.spec.window
        block = rows[-self.spec.window :].transpose(1, 2, 0, 3).copy()
        blocks = (*self.blocks, block)
        length = self.length + block.shape[2]
        while length - blocks[0].shape[2] >= self.spec.window:
            length -= blocks[0].shape[2]
            blocks = blocks[1:]
        return KVWindow(self.spec, blocks, length)

    def read_into(self, slots: Array) -> None:
        """slots: [keys of all layers then values, heads, window, head size]. The newest frame goes last."""
        empty = slots.shape[2] - self.length
        if empty > 0:
            slots[:, :, :empty] = 0
        if self.blocks:
            oldest = self.blocks[0][:, :, max(0, -empty) :]
            np.concatenate([oldest, *self.blocks[1:]], axis=2, out=slots[:, :, max(0, empty) :])


@dataclass(frozen=True)
class Prediction:
    """The predictor after the tokens so far."""

    state: Array  # [1, each layer's hidden and cell state]
    output: Array | None  # [1, width]; None until it has read the blank that starts every transcript


@dataclass(frozen=True)
class Encoded:
    """What the encoder gives for one chunk."""

    frames: Array  # [frames, decoder width]
    kv: Array  # [frames, keys of all layers then values, heads, head size]
    gated: Array  # [frames, layers, width], the convolutions' inputs


@dataclass(frozen=True)
class Voice:
    prompt: int
    kv: KVWindow  # for a speaker, of only the frames that it ran on
    convolution: Array  # [layers, kernel - 1, width], the last inputs
    prediction: Prediction

    @classmethod
    def initial(cls, manifest: SpeechManifest, prompt: int) -> "Voice":
        zeros = {spec.name: np.zeros(spec.shape, np.float32) for spec in manifest.recurrent_states}
        return cls(prompt, KVWindow(manifest.kv_state), zeros["convolution"], Prediction(zeros["predictor"], None))

    def after(self, encoded: Encoded, prediction: Prediction) -> "Voice":
        """It keeps nothing of `encoded`'s memory."""
        kept = self.convolution.shape[1]
        inputs = np.concatenate([self.convolution, encoded.gated[-kept:].transpose(1, 0, 2)], axis=1)
        return Voice(self.prompt, self.kv.extended(encoded.kv), inputs[:, -kept:], prediction)
