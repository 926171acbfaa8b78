"""Runs a graph in LiteRT-LM's contract on the GPU. Its caches stay there until a session evicts, forks or saves."""

import functools
from collections.abc import Callable

from everlite._backends.static import StaticBackend
from everlite._backends.static_inputs import Embedder
from everlite._backends.static_state import Slots, StaticState
from everlite._native.gpu import GpuModel, Lease, Pool
from everlite._native.litert import arrays_of
from everlite.common.arrays import Array
from everlite.format.static import StaticGraph


class _OnGpu:
    def __init__(self, model: GpuModel, lease: Lease) -> None:
        self._model = model
        self.lease = lease

    def download(self, stacks: dict[str, Array]) -> None:
        for name, buffer in self.lease.buffers.items():
            stacks[name][0] = self._model.download(buffer)


class StaticGpuBackend(StaticBackend[GpuModel]):
    """Recurrent state crosses at every step, since a session keeps more of it than the graph does."""

    def __init__(self, model: GpuModel, graph: StaticGraph, embedders: dict[str, Embedder]) -> None:
        self._pool = Pool(model, "decode", [port.name for port in graph.keys + graph.values])
        super().__init__(model, graph, embedders)

    def _bind(self, name: str, state: StaticState) -> Callable[[], None]:
        tensors, results = self._tensors(name, state)
        return functools.partial(self._call, name, state.slots, arrays_of(tensors), arrays_of(results))

    def _call(self, signature: str, slots: Slots, arrays: dict[str, Array], results: dict[str, Array]) -> None:
        target = self._pool.take()
        source = self._source(slots)
        self.model.run(signature, arrays, source.buffers, target.buffers)
        slots.written_elsewhere(_OnGpu(self.model, target))
        if "logits" in arrays:
            arrays["logits"][...] = self.model.result(signature, "logits")
        for name, array in results.items():
            array[...] = self.model.result(signature, name)

    def _source(self, slots: Slots) -> Lease:
        if isinstance(slots.elsewhere, _OnGpu):
            return slots.elsewhere.lease
        lease = self._pool.take()
        for name, buffer in lease.buffers.items():
            self.model.upload(buffer, slots.stacks[name][0])
        return lease
