"""One KV state's caches on the GPU, and the signatures that move rows into and out of them."""

import numpy as np

from everlite._native.gpu import GpuModel, Lease, Pool
from everlite.common.arrays import Array
from everlite.format import gpu
from everlite.format.states import KVSpec


def placement(name: str, slots: int, rows: int, chosen: Array) -> dict[str, Array]:
    """The inputs that send the first rows of a signature to the `chosen` slots of a state."""
    if rows == 1:
        return {
            f"k_corner_{name}": np.array([0, 0, chosen[0], 0], np.int32),
            f"v_corner_{name}": np.array([0, 0, 0, chosen[0]], np.int32),
        }
    places = np.zeros((1, 1, slots, rows), np.float32)
    places[0, 0, chosen, np.arange(len(chosen))] = 1
    return {f"places_{name}": places}


class GpuCaches:
    """A signature cannot write the buffers that it reads, so each write gives a new lease, and leaves the old whole."""

    def __init__(self, model: GpuModel, spec: KVSpec, slots: int, float_bytes: int) -> None:
        self.spec = spec
        self.slots = slots
        self.nbytes = 2 * len(spec.layers) * spec.heads * slots * spec.head_size * float_bytes  # of a lease
        self._model = model
        names = [gpu.cache_name(spec.prefix, kind, layer) for kind in "kv" for layer in spec.layers]
        self.pool = Pool(model, gpu.write_name(spec.name), names)

    def read(self, cache: Lease, slots: Array) -> Array:
        """float32 [keys then values, heads, slots, head size]."""
        spec = self.spec
        signature = gpu.read_name(spec.name)
        rows = np.empty((2 * len(spec.layers), spec.heads, len(slots), spec.head_size), np.float32)
        for start in range(0, len(slots), gpu.TRANSFER_ROWS):
            chosen = slots[start : start + gpu.TRANSFER_ROWS]
            self._model.run(signature, placement(spec.name, self.slots, gpu.TRANSFER_ROWS, chosen), cache.buffers, {})
            result = self._model.result(signature, "rows").reshape(len(rows), spec.heads, -1, spec.head_size)
            rows[:, :, start : start + len(chosen)] = result[:, :, : len(chosen)]
        return rows

    def written(self, cache: Lease, slots: Array, rows: Array) -> Lease:
        """A copy that has `rows`, as `read` gives them, in those slots."""
        spec = self.spec
        padded = np.zeros((*rows.shape[:2], gpu.TRANSFER_ROWS, spec.head_size), np.float32)
        for start in range(0, max(1, len(slots)), gpu.TRANSFER_ROWS):
            chosen = slots[start : start + gpu.TRANSFER_ROWS]
            padded[:, :, : len(chosen)] = rows[:, :, start : start + len(chosen)]
            values = placement(spec.name, self.slots, gpu.TRANSFER_ROWS, chosen)
            values["rows"] = padded.reshape(1, -1, gpu.TRANSFER_ROWS, spec.head_size)
            target = self.pool.take()
            self._model.run(gpu.write_name(spec.name), values, cache.buffers, target.buffers)
            cache = target
        return cache

    def copy(self, cache: Lease) -> Lease:
        spec = self.spec
        nothing = np.empty((2 * len(spec.layers), spec.heads, 0, spec.head_size), np.float32)
        return self.written(cache, np.arange(0), nothing)
