"""Runs encoder steps. Each voice is one row of a step, with its own caches and mask."""

import functools
from collections.abc import Sequence

import numpy as np

from everlite._native.litert import CompiledModel, Tensors
from everlite._speech.chunks import Chunk
from everlite._speech.voice import Encoded, Voice
from everlite.common.arrays import Array
from everlite.format.layout import MASK_VALUE
from everlite.format.manifest import MEL_CONTEXT, SUBSAMPLING, SpeechManifest

_SHAPES_KEPT = 2
_BATCH_AXIS = [0]


class StepBuffers:
    """The inputs and outputs for steps of one shape, and the call that runs on them."""

    def __init__(self, model: CompiledModel, manifest: SpeechManifest, batch: int, size: int) -> None:
        spec = manifest.kv_state
        frames = batch * size
        shapes = {
            "mels": (batch, SUBSAMPLING * size + MEL_CONTEXT, manifest.mel.bins, 1),
            "mask_2": (batch, 4 * size + 3, 1, 1),
            "mask_3": (batch, 2 * size + 1, 1, 1),
            "mask": (batch, 1, size, manifest.left_context + size),
            "prompt": (frames, manifest.prompts or 1),
            "frames": (frames, manifest.decoder_width),
            "new_kv": (frames, 2 * manifest.layers, spec.heads, spec.head_size),
            "new_conv": (frames, manifest.layers, manifest.width),
        }
        tensors = {name: Tensors.zeros([name], shape, free=_BATCH_AXIS) for name, shape in shapes.items()}
        kv_names = [f"{kind}_{layer}" for kind in "kv" for layer in spec.layers]
        kv = Tensors.zeros(kv_names, (batch, spec.heads, manifest.left_context, spec.head_size), free=_BATCH_AXIS)
        convolution_names = [f"conv_{layer}" for layer in range(manifest.layers)]
        convolution = Tensors.zeros(convolution_names, (batch, manifest.kernel - 1, manifest.width), free=_BATCH_AXIS)
        self.arrays = {name: group.stack[0] for name, group in tensors.items()}
        self.kv = kv.stack
        self.convolution = convolution.stack
        self.call = model.bind(f"encode_{size}", [*tensors.values(), kv, convolution])


class Encoder:
    def __init__(self, model: CompiledModel, manifest: SpeechManifest, chunk_frames: int) -> None:
        self._left_context = manifest.left_context
        self._chunk_frames = chunk_frames
        self.buffers = functools.lru_cache(_SHAPES_KEPT)(functools.partial(StepBuffers, model, manifest))

    def run(self, voices: Sequence[Voice], chunks: Sequence[Chunk]) -> list[Encoded]:
        """The chunks are of one size. The results are good until the next run."""
        size = chunks[0].size
        buffers = self.buffers(len(voices), size)
        arrays = buffers.arrays
        arrays["prompt"][...] = 0
        results = []
        for row, (voice, chunk) in enumerate(zip(voices, chunks, strict=True)):
            arrays["mels"][row, ..., 0] = chunk.mels
            arrays["mask_2"][row, :, 0, 0] = chunk.masks[0]
            arrays["mask_3"][row, :, 0, 0] = chunk.masks[1]
            arrays["mask"][row, 0] = self._attention_mask(voice.kv.length, chunk)
            arrays["prompt"][row * size : (row + 1) * size, voice.prompt] = 1
            voice.kv.read_into(buffers.kv[:, row])
            buffers.convolution[:, row] = voice.convolution
            own = slice(row * size, row * size + chunk.frames)
            results.append(Encoded(arrays["frames"][own], arrays["new_kv"][own], arrays["new_conv"][own]))
        buffers.call()
        return results

    def _attention_mask(self, cached: int, chunk: Chunk) -> Array:
        """[size, left context + size]. A frame sees its own chunk, and the whole chunks of the left context."""
        queries = np.arange(chunk.size)[:, None]
        keys = np.arange(-self._left_context, chunk.size)
        chunks_back = queries // self._chunk_frames - keys // self._chunk_frames
        in_reach = (chunks_back >= 0) & (chunks_back <= self._left_context // self._chunk_frames)
        in_audio = (keys >= -cached) & (keys < chunk.frames)
        return np.where(in_reach & in_audio, 0, MASK_VALUE)
