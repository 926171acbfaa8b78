"""Signatures whose attention is everlite's own kernel. They take no mask and no cache: the runtime tells it those."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from everlite.common.arrays import Array
from everlite.format.layout import DRAFTER, CacheLayout, Drafter, Rotary, Signature
from everlite.format.manifest import (
    ATTENTION,
    DIRECT,
    FUSED_DECODE,
    FUSED_DRAFT,
    FUSED_FILL,
    FUSED_STEP,
    FUSED_VERIFY,
    HEAD,
    OPERATORS,
    Fused,
)
from everlite_export import _ops as ops
from everlite_export._ops.network import POSITIONS, TextNetwork
from everlite_export._targets import cpu
from everlite_export._targets.decoder import cache_owners
from everlite_export._targets.direct import NO_NORM, DirectLowering
from everlite_export._targets.lowering import Lowering, Weights
from everlite_export._targets.recurrent import FusedRecurrentLayers
from everlite_export._tflite.graph import Graph, Tensor

ANY_ROWS = Signature(sessions=1, rows=None)  # only the kernel knows whose they are


@dataclass(frozen=True)
class _Heads:
    """Queries or keys, as what the kernel is given and what it does to that."""

    source: ops.Node
    epsilon: float
    gains: Array


def _peeled(node: ops.Node, head_dim: int, rotary: Rotary | None) -> _Heads:
    """Leaves the kernel a rotation, the gains before it, and an RMS norm of each head before those."""
    if rotary:
        node = node.inputs[0]
    gains = np.ones(node.width, np.float32)
    if isinstance(node, ops.Scale):
        gains = node.factors.astype(np.float32)
        node = node.inputs[0]
    if isinstance(node, ops.RMSNorm) and not isinstance(node, ops.LayerNorm) and node.size == head_dim:
        return _Heads(node.inputs[0], node.eps, gains)
    return _Heads(node, NO_NORM, gains)


def _common_rotary(node: ops.Attend) -> Rotary | None:
    q, k, _ = node.inputs
    if isinstance(q, ops.Rope) and isinstance(k, ops.Rope) and q.rotary == k.rotary:
        return q.rotary if q.head_dim == k.head_dim == node.head_dim else None
    return None


class FusedState(cpu.HostState):
    def __init__(self, graph: Graph, layout: CacheLayout, signature: Signature, prefix: str, first_state: int) -> None:
        """`first_state` is the index, among the manifest's states, of this layout's first."""
        super().__init__(graph, layout, signature, prefix)
        self._recurrent = FusedRecurrentLayers(graph, signature)
        self._places = {
            layer: (first_state + state, at)
            for state, layers in enumerate(layout.layers_by_form.values())
            for at, layer in enumerate(layers)
        }

    def cache_positions(self) -> Tensor:
        return self.graph.cast(self.ids(POSITIONS), "float32").reshape(-1, 1)

    def lower_attend(self, layer_index: int, node: ops.Attend, values: Mapping[ops.Node, Tensor]) -> Tensor:
        g = self.graph
        rotary = _common_rotary(node)
        q, k = (_peeled(source, node.head_dim, rotary) for source in node.inputs[:2])
        sources = [values[q.source], values[k.source]]
        v = values[node.inputs[2]]
        # XNNPACK sends its threads to sleep if they took part in the last operator before ours, and waking them
        # takes longer than a short attention. So the values are copied out of its product, by the caller alone.
        places = [*(source.place for source in sources), v.place if g.name.startswith(DIRECT) else (v, 0)]
        matrices, columns = zip(*places, strict=True)
        settings = struct.pack("<5i2f", *self._places[layer_index], *columns, q.epsilon, k.epsilon)
        inputs = [*matrices, g.settings(settings), g.constant(q.gains[None]), g.constant(k.gains[None])]
        if rotary:
            inputs += self.angles(self.layout.rotaries.index(rotary))
        return g.apply(ATTENTION, inputs, sources[0].shape)

    def finish(self) -> None:
        """The kernel hands the new rows to the runtime itself."""


def _last_with_state(network: TextNetwork) -> ops.Node:
    """The output of the last layer that writes any state. The layers after it only borrow keys and values."""
    nodes = ops.ordered(network.hidden)
    writers = {*cache_owners(nodes), *(node for node in nodes if isinstance(node, ops.CausalConvolution | ops.Scan))}
    last = max(index for index, node in enumerate(nodes) if node in writers)
    outputs = (node for node in nodes[last:] if node in network.layer_outputs and node.width == network.hidden.width)
    return next(node for node in outputs if writers <= set(ops.ordered(node)))


def lower(
    network: TextNetwork,
    weights: Weights,
    layout: CacheLayout,
    drafter: Drafter | None,
    kind: type[Lowering] = Lowering,
) -> list[Graph]:
    graphs = []
    for name in (FUSED_STEP, FUSED_DECODE, FUSED_VERIFY):
        lowering = kind(name, network, weights, fused=True)
        state = FusedState(lowering.graph, layout, ANY_ROWS, "", 0)
        graphs.append(cpu.lower_step(lowering, network, state, drafter))
        if name != FUSED_STEP:
            lowering.graph.output("logits", lowering.run(network.logits, state), resizable=[0])
    filled = _last_with_state(network)
    if filled is not network.hidden and not network.captures:
        lowering = kind(FUSED_FILL, network, weights, fused=True)
        state = FusedState(lowering.graph, layout, ANY_ROWS, "", 0)
        lowering.graph.output("hidden", lowering.run(filled, state), resizable=[0])
        graphs.append(lowering.graph)
    if drafter:
        lowering = kind(FUSED_DRAFT, network, weights, fused=True)
        signature = cpu.draft_signature(drafter)
        state = FusedState(lowering.graph, drafter.cache, signature, DRAFTER, len(layout.layers_by_form))
        graphs.append(cpu.lower_draft(lowering, network, state))
    return graphs


def lower_direct(network: TextNetwork, weights: Weights, layout: CacheLayout, drafter: Drafter | None) -> list[Graph]:
    head = cpu.lower_head(DirectLowering(HEAD, network, weights), network)
    return [*lower(network, weights, layout, drafter, DirectLowering), head]


def describe(graphs: list[Graph]) -> Fused | None:
    if not graphs:
        return None
    codes = {operator.code for graph in graphs for operator in graph.operators}
    return Fused([graph.name for graph in graphs], sorted(codes & OPERATORS))
