"""What runs a speech model's graphs. Only the holder of the scheduler's lock calls it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from everlite._native import litert, weight_cache
from everlite._native.selection import select
from everlite._speech.chunks import Chunk
from everlite._speech.encoder import Encoder
from everlite._speech.transducer import Decoded, Transducer
from everlite._speech.voice import Encoded, Prediction, Voice
from everlite.common.arrays import Array
from everlite.format.bundle import Bundle
from everlite.format.manifest import GRAPH, SpeechManifest


class SpeechBackend(Protocol):
    """It keeps nothing of any voice, so a call that fails or is interrupted can simply be made again."""

    def load(self) -> object:
        """Readies the graphs now. The other calls do so when they must."""

    def encode(self, voices: Sequence[Voice], chunks: Sequence[Chunk]) -> list[Encoded]:
        """One step, with a row for each voice. The chunks are of one size. The results are good until the next."""

    def decode(self, frames: Array, prediction: Prediction) -> Decoded: ...

    def release(self) -> None:
        """Frees the weights, the buffers and the threads."""


@dataclass(frozen=True)
class Graphs:
    model: litert.CompiledModel
    encoder: Encoder
    transducer: Transducer


class HostSpeechBackend:
    """On the CPU, with the voices in NumPy."""

    def __init__(self, bundle: Bundle[SpeechManifest], lookahead: int, threads: int) -> None:
        self._bundle = bundle
        self._chunk_frames = lookahead + 1
        self._threads = threads
        self._graphs: Graphs | None = None

    def load(self) -> Graphs:
        if self._graphs is None:
            bundle = self._bundle
            bundle.check()
            graph = bundle.folder / GRAPH
            selection = select(bundle.manifest)
            model = weight_cache.compile_cached(graph, bundle.packed_folder, self._threads, selection=selection)
            encoder = Encoder(model, bundle.manifest, self._chunk_frames)
            self._graphs = Graphs(model, encoder, Transducer(model, bundle.manifest))
        return self._graphs

    def encode(self, voices: Sequence[Voice], chunks: Sequence[Chunk]) -> list[Encoded]:
        return self.load().encoder.run(voices, chunks)

    def decode(self, frames: Array, prediction: Prediction) -> Decoded:
        return self.load().transducer.decode(frames, prediction)

    def release(self) -> None:
        graphs = self._graphs
        self._graphs = None  # first, so that an interrupt cannot leave closed graphs in use
        if graphs:
            graphs.model.close()
