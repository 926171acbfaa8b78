"""Runs encoder steps. Each voice is one row of a step, with its own caches and mask."""

import functools
from collections.abc import Sequence

from everlite._native.litert import CompiledModel, Tensors
from everlite._speech.chunks import Chunk
from everlite._speech.voice import Voice
from everlite.common.arrays import Array
from everlite.format.manifest import MEL_CONTEXT, SUBSAMPLING, SpeechManifest

MOST_ROWS = 8


class Encoder:
    def __init__(self, model: CompiledModel, manifest: SpeechManifest, chunk: int) -> None:
        self._chunk, self.bound = chunk, functools.lru_cache(2)(functools.partial(_Bound, model, manifest))

    def run(self, voices: Sequence[Voice], chunks: Sequence[Chunk]) -> list[tuple[Array, Array, Array]]:
        """For each voice: its frames, and its new rows for `commit`. They are good until the next run."""
        size = chunks[0].size
        bound = self.bound(len(voices), size)
        inputs = bound.arrays
        inputs["prompt"][...] = 0
        for row, (voice, chunk) in enumerate(zip(voices, chunks, strict=True)):
            inputs["mels"][row, ..., 0] = chunk.mels
            for name, mask in zip(("mask_2", "mask_3"), chunk.masks, strict=True):
                inputs[name][row, :, 0, 0] = mask
            inputs["prompt"][row * size : (row + 1) * size, voice.prompt] = 1
            voice.fill(bound.rows[:, row], inputs["mask"][row, 0], chunk.frames, self._chunk)
            bound.convolution[:, row] = voice.convolution
        bound.call()
        spans = [slice(row * size, row * size + chunk.frames) for row, chunk in enumerate(chunks)]
        return [(inputs["frames"][at], inputs["new_kv"][at], inputs["new_conv"][at]) for at in spans]


class _Bound:
    """The buffers for steps of one shape."""

    def __init__(self, model: CompiledModel, m: SpeechManifest, count: int, size: int) -> None:
        head, frames = m.width // m.heads, count * size
        shapes = {
            "mels": (count, SUBSAMPLING * size + MEL_CONTEXT, m.mel.bins, 1),
            "mask_2": (count, 4 * size + 3, 1, 1),
            "mask_3": (count, 2 * size + 1, 1, 1),
            "mask": (count, 1, size, m.left_context + size),
            "prompt": (frames, m.prompts or 1),
            "frames": (frames, m.decoder_width),
            "new_kv": (frames, 2 * m.layers, m.heads, head),
            "new_conv": (frames, m.layers, m.width),
        }
        tensors = {name: Tensors.zeros([name], shape, free=[0]) for name, shape in shapes.items()}
        names = [f"{kind}_{layer}" for kind in "kv" for layer in range(m.layers)]
        rows = Tensors.zeros(names, (count, m.heads, m.left_context, head), free=[0])
        convolution = Tensors.zeros(
            [f"conv_{layer}" for layer in range(m.layers)], (count, m.kernel - 1, m.width), free=[0]
        )
        self.arrays = {name: group.stack[0] for name, group in tensors.items()}
        self.rows, self.convolution = rows.stack, convolution.stack
        self.call = model.bind(f"encode_{size}", [*tensors.values(), rows, convolution])
