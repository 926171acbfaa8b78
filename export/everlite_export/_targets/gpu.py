"""Signatures that LiteRT's GPU accelerator takes whole. Their shapes are fixed, and their values fit float16."""

import itertools
from collections.abc import Mapping, Sequence

from everlite import Error
from everlite.foreign.placeholders import is_placeholder
from everlite.format import gpu
from everlite.format.layout import DRAFTER, CacheLayout, Drafter
from everlite.format.recurrence import MOST_PORTABLE_ROWS
from everlite.format.states import KVSpec, kv_states
from everlite_export import _ops as ops
from everlite_export._ops.network import POSITIONS, TextNetwork
from everlite_export._targets.decoder import position_scale
from everlite_export._targets.gpu_state import POSITION_SCALE, Caches, GpuState
from everlite_export._targets.lowering import GpuLowering, Lowering, State, Weights
from everlite_export._tflite.graph import FREE_AXIS, Graph

_CHUNK = 128  # rows of a prefill step
_FIRST_PLACEHOLDER = 1009  # small, since stock LiteRT prepares these signatures as they stand


def step_rows(network: TextNetwork) -> list[int]:
    has_scans = any(isinstance(node, ops.Scan) for node in ops.ordered(network.hidden))
    return [1, gpu.LOGITS_ROWS, MOST_PORTABLE_ROWS if has_scans else _CHUNK]


def placeholders(specs: Sequence[KVSpec], others: Sequence[Graph]) -> dict[str, int]:
    """A prime for each state's slots. LiteRT replaces its multiples too, so it must divide no size of the model."""
    sizes = {size for graph in others for tensor in graph.pruned()[1] for size in tensor.shape}
    primes = filter(is_placeholder, itertools.count(_FIRST_PLACEHOLDER))
    unused = (prime for prime in primes if all(size % prime for size in sizes))
    return {spec.name: prime for spec, prime in zip(specs, unused, strict=False)}


class _Signatures:
    def __init__(self, network: TextNetwork, weights: Weights, slots: Mapping[str, int]) -> None:
        self._network = network
        self._weights = weights
        self._slots = slots
        embeds = [node for node in network.nodes() if isinstance(node, ops.Embed)]
        self._embeds = {node: f"embedded_{index}" for index, node in enumerate(embeds)}

    def _lowering(self, name: str, rows: int, *roots: ops.Node) -> Lowering:
        lowering = GpuLowering(name, self._network, self._weights)
        for node in ops.ordered(*roots):
            if isinstance(node, ops.Embed):
                lowering.values[node] = lowering.graph.input(self._embeds[node], (rows, node.width))
        return lowering

    def embed(self) -> Graph:
        """All that depends on an id or a position, neither of which float16 could hold."""
        lowering = Lowering(gpu.EMBED, self._network, self._weights)
        g = lowering.graph
        ids = {name: g.input(name, (FREE_AXIS,), "int32", resizable=[0]) for name in ("tokens", POSITIONS)}
        scales = set()
        for node in self._network.nodes():
            if isinstance(node, ops.Input):
                lowering.values[node] = ids[node.name]
            if isinstance(node, ops.PositionScale):
                scales.add((node.beta, node.period))
        for node, name in self._embeds.items():
            g.output(name, lowering.run(node, State()), resizable=[0])
        if len(scales) > 1:
            raise Error("on the GPU, every scale_by_position of a model must have the same settings")
        for beta, period in scales:
            positions = g.cast(ids[POSITIONS], "float32").reshape(-1, 1)
            g.output(POSITION_SCALE, position_scale(positions, beta, period), resizable=[0])
        return g

    def step(self, rows: int, layout: CacheLayout, drafter: Drafter | None) -> Graph:
        network = self._network
        lowering = self._lowering(gpu.step_name(rows), rows, network.hidden)
        g = lowering.graph
        state = GpuState(g, layout, rows, self._slots)
        outputs = {"hidden": network.hidden, "captures": network.captures}
        if rows <= gpu.LOGITS_ROWS:
            outputs["logits"] = network.logits
        for name, node in outputs.items():
            if node:
                g.output(name, lowering.run(node, state))
        state.finish()
        if drafter:
            state = GpuState(g, drafter.cache, rows, self._slots, DRAFTER)
            for index, (keys, values) in enumerate(network.draft_contexts()):
                state.append(index, lowering.run(keys, state), lowering.run(values, state))
        return g

    def head(self) -> Graph:
        network = self._network
        lowering = GpuLowering(gpu.HEAD, network, self._weights)
        lowering.values[network.hidden] = lowering.graph.input("hidden", (gpu.LOGITS_ROWS, network.hidden.width))
        lowering.graph.output("logits", lowering.run(network.logits, State()))
        return lowering.graph

    def draft(self, drafter: Drafter) -> Graph:
        lowering = self._lowering(gpu.DRAFT, drafter.block, *self._network.draft.values())
        state = GpuState(lowering.graph, drafter.cache, drafter.block, self._slots, DRAFTER)
        for name, node in self._network.draft.items():
            lowering.graph.output(name, lowering.run(node, state))
        return lowering.graph


def _transfers(spec: KVSpec, slots: int) -> list[Graph]:
    """They move rows out of a cache and into it, as [1, (keys then values) * heads, rows, head_dim]."""
    tensors = list(itertools.product("kv", spec.layers))
    reading = Graph(gpu.read_name(spec.name))
    caches = Caches(reading, spec, slots, gpu.TRANSFER_ROWS)
    reading.output("rows", reading.concat([caches.read(kind, layer) for kind, layer in tensors], 1))

    writing = Graph(gpu.write_name(spec.name))
    caches = Caches(writing, spec, slots, gpu.TRANSFER_ROWS)
    rows = writing.input("rows", (1, len(tensors) * spec.heads, gpu.TRANSFER_ROWS, spec.head_size))
    for index, (kind, layer) in enumerate(tensors):
        first = index * spec.heads
        caches.written(kind, layer, writing.slice(rows, 1, first, first + spec.heads))
    return [reading, writing]


def lower(
    network: TextNetwork, weights: Weights, layout: CacheLayout, drafter: Drafter | None, others: Sequence[Graph]
) -> tuple[list[Graph], dict[str, int]]:
    """Also returns the placeholders. `others` are the bundle's other signatures."""
    specs = kv_states(layout, "")
    if drafter:
        specs += kv_states(drafter.cache, DRAFTER)
    slots = placeholders(specs, others)
    signatures = _Signatures(network, weights, slots)
    graphs = [signatures.embed(), *(signatures.step(rows, layout, drafter) for rows in step_rows(network))]
    graphs.append(signatures.head())
    if drafter:
        graphs.append(signatures.draft(drafter))
    for spec in specs:
        graphs += _transfers(spec, slots[spec.name])
    return graphs, slots
