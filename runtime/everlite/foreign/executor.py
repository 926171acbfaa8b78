"""Runs a graph in LiteRT-LM's contract. One buffer is bound as both the input and the output of each cache."""

import weakref
from collections.abc import Sequence

import numpy as np

from everlite._engine.cache import Step
from everlite._engine.eviction import Rule
from everlite._engine.executor import Executor, Outcome
from everlite._native.litert import Call, CompiledModel, Tensors
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.foreign.cache import Slots, StaticCache
from everlite.format.bundle import Bundle
from everlite.format.manifest import EMBEDDER, Manifest
from everlite.format.rotary import Angles
from everlite.format.static import Port, StaticGraph

_HIDDEN = {"float32": -0.7 * float(np.finfo(np.float32).max), "float16": -45824.0}  # as LiteRT-LM has them
_PROBE_SLOT = 13


def _tensor(port: Port) -> Tensors:
    return Tensors.zeros([port.name], port.shape, port.dtype)


class StaticExecutor(Executor):
    def __init__(self, model: CompiledModel, bundle: Bundle[Manifest], rule: Rule, threads: int) -> None:
        super().__init__(model, bundle.manifest, rule)
        assert bundle.manifest.static
        self._graph: StaticGraph = bundle.manifest.static
        self._names = {signature.rows: name for name, signature in self._graph.signatures.items()} | {1: "decode"}
        self._buffers = {
            name: {role: _tensor(port) for role, port in (s.inputs | {p.name: p for p in s.outputs}).items()}
            for name, s in self._graph.signatures.items()
        }
        self._calls: weakref.WeakKeyDictionary[Slots, dict[str, Call]] = weakref.WeakKeyDictionary()
        for name, ports in (self._graph.embedder or {}).items():
            self._token, self._embedding = map(_tensor, ports)
            self._embed = CompiledModel(bundle.folder / EMBEDDER, threads).bind(name, [self._token, self._embedding])
        if self._graph.rotary:
            self._check_rotary()

    def new_cache(self) -> StaticCache:
        return StaticCache(self.manifest, self._graph, self.rule)

    def _run(self, slots: Slots, tokens: Sequence[int], start: int, rows: int, first_seen: int = 0) -> dict[str, Array]:
        name, count = self._names[rows], len(tokens)
        arrays = {role: tensors.stack[0] for role, tensors in self._buffers[name].items()}
        for role, values in [("tokens", tokens), ("positions", range(start, start + count))]:
            if role in arrays:
                arrays[role].reshape(-1)[:] = [*values, *[0] * (rows - count)]
        for row, token in enumerate(tokens) if "embeddings" in arrays else ():
            self._token.stack[...] = token
            self._embed()
            arrays["embeddings"][0, row] = self._embedding.stack.reshape(-1)
        if "mask" in arrays:
            mask = arrays["mask"][0, 0]
            mask[...] = _HIDDEN.get(mask.dtype.name, False)
            for row in range(count):
                mask[row, first_seen : start + row + 1] = mask.dtype == bool
        calls = self._calls.setdefault(slots, {})
        if name not in calls:
            calls[name] = self.model.bind(name, [*self._buffers[name].values(), *slots.tensors])
        calls[name]()
        return arrays

    def run(self, steps: Sequence[Step]) -> list[Outcome]:
        """One session after another."""
        outcomes, nothing = [], np.empty((0, self.manifest.vocabulary), np.float32)
        for step in steps:
            assert isinstance(step.cache, StaticCache) and step.cache.block
            arrays = self._run(step.cache.block, step.tokens, step.cache.filled, step.padded)
            logits = arrays["logits"][0].astype(np.float32) if step.outputs else nothing
            outcomes.append(Outcome(logits, [], nothing, nothing))
        return outcomes

    def _check_rotary(self) -> None:
        """A token that sees only itself has the same keys anywhere, but for their rotation."""
        graph, slots = self._graph, Slots(self._graph)
        if not graph.rotary or len(graph.rotary) != len(graph.keys):
            raise Error(f"the rotary settings are not for this model, which has {len(graph.keys)} layers")
        if not graph.keys[0].dtype.startswith("float"):
            raise Error("this model's keys are integers, which cannot be rotated; load it without rotary settings")
        far = min(_PROBE_SLOT, graph.length - 1)
        for slot in (0, far):
            self._run(slots, [self.manifest.vocabulary // 2], slot, 1, first_seen=slot)
        masked = "mask" in graph.signatures["decode"].inputs  # with no mask of ours, only the first layer can tell
        for port, rotary in list(zip(graph.keys, graph.rotary, strict=True))[: None if masked else 1]:
            keys = np.moveaxis(slots.arrays[port.name], graph.key_axis, 0)[[0, far]].astype(np.float32)
            fits = not rotary or 2 * len(rotary.frequencies) <= keys.shape[-1]
            moved = Angles(rotary, graph.length).advance(keys[0], far) if rotary and fits else keys[0]
            if not fits or np.linalg.norm(moved - keys[1]) > 0.03 * np.linalg.norm(keys[1]):
                raise Error(f"the rotary settings do not turn {port.name} as the model does; name its own checkpoint")
