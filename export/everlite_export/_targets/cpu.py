"""A bundle's text signatures: angles, masks and the KV cache come in, and the cache's new rows go out."""

import functools
from collections.abc import Mapping

from everlite.format.layout import DRAFTER, SMALLEST_SCALE, CacheLayout, Drafter, Form, Signature
from everlite.format.manifest import HEAD
from everlite_export import _ops as ops
from everlite_export._ops.network import TextNetwork
from everlite_export._targets.attention import Rows, attention
from everlite_export._targets.decoder import DecoderState
from everlite_export._targets.lowering import Lowering, State, Weights
from everlite_export._targets.recurrent import RecurrentLayers
from everlite_export._tflite.graph import Graph, Tensor

SIGNATURES = {
    "prefill": Signature(sessions=1, rows=None),
    "decode": Signature(sessions=None, rows=1),
    "verify": Signature(sessions=None, rows=4),
}
_SLOTS = 16  # of the cache, at load


class HostState(DecoderState):
    """A cache that the runtime holds, and the graph only reads. `prefix` begins the names of its tensors."""

    def __init__(self, graph: Graph, layout: CacheLayout, signature: Signature, prefix: str = "") -> None:
        super().__init__(graph, layout, signature)
        self.prefix = prefix
        self._new_rows: dict[tuple[str, int], Tensor] = {}
        self._with_cache = functools.cache(self._join_to_cache)
        self._recurrent = RecurrentLayers(graph, signature)

    def lower(self, node: ops.Stateful, values: Mapping[ops.Node, Tensor]) -> Tensor:
        inputs = [values[source] for source in node.inputs]
        match node:
            case ops.CausalConvolution():
                return self._recurrent.convolve(node, *inputs)
            case ops.Scan():
                return self._recurrent.scan(node, *inputs)
        return super().lower(node, values)

    def new_ids(self, name: str) -> Tensor:
        return self.graph.input(name, (self.sessions * self.rows,), "int32", resizable=[0])

    def new_angles(self, rotary_index: int) -> tuple[Tensor, Tensor]:
        shape = self.sessions * self.rows, len(self.layout.rotaries[rotary_index].frequencies)
        cos = self.graph.input(f"{self.prefix}cos_{rotary_index}", shape, resizable=[0])
        sin = self.graph.input(f"{self.prefix}sin_{rotary_index}", shape, resizable=[0])
        return cos, sin

    def new_mask(self, form: Form) -> Tensor:
        index = list(self.layout.layers_by_form).index(form)
        free_axis = 0 if self.signature.rows else 2
        shape = self.sessions, 1, self.rows, _SLOTS + self.rows
        return self.graph.input(f"{self.prefix}mask_{index}", shape, resizable=[free_axis, 3])

    def attend(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.append(layer_index, k, v)
        keys = self._with_cache("k", layer_index, k)
        values = self._with_cache("v", layer_index, v)
        form = self.forms[layer_index]
        if self.signature.rows:
            return self._attend_few_rows(q, keys, values, form)
        return self._attend_many_rows(q, keys, values, form)

    def _attend_few_rows(self, q: Tensor, keys: Rows, values: Rows, form: Form) -> Tensor:
        """The cache dwarfs the scores, so it goes straight into the products, which XNNPACK then reads as int8."""
        _, kv_heads, head_dim = form
        group = self.group_size(q, form)
        queries = self.by_head(q, head_dim).reshape(-1, kv_heads, group * self.rows, head_dim)
        result = attention(queries, keys, values, lambda: self.stacked_mask(form, group))
        if self.rows > 1:
            result = result.reshape(-1, kv_heads * group, self.rows, head_dim).transpose(0, 2, 1, 3)
        return result.reshape(-1, q.shape[1])

    def _attend_many_rows(self, q: Tensor, keys: Rows, values: Rows, form: Form) -> Tensor:
        """There is one session, so the queries can be [kv_heads, group, rows, head_dim]."""
        queries = q.reshape(-1, form.heads, self.group_size(q, form), form.head_size).transpose(1, 2, 0, 3)
        result = attention(queries, keys, values, lambda: self.mask(form), merge=True)
        return result.transpose(2, 0, 1, 3).reshape(-1, q.shape[1])

    def _join_to_cache(self, kind: str, layer_index: int, new: Tensor) -> Rows:
        """The cache with the new rows after it.

        New rows are rounded as cached ones are, so a token looks the same from its own step as from later ones.
        Joining them before the conversion to float also keeps XNNPACK from converting all layers ahead of the first.
        """
        g = self.graph
        _, kv_heads, head_dim = self.forms[layer_index]
        name = self.prefix + kind
        free_axes = [] if self.signature.sessions else [0]
        merged_shape = kv_heads, 1, -1, head_dim
        shape = self.sessions, kv_heads, _SLOTS, head_dim
        cached = g.input(f"{name}_{layer_index}", shape, self.layout.dtype, resizable=[*free_axes, 2])
        new = self.by_head(new, head_dim)
        if self.layout.dtype == "float32":
            return Rows([g.concat([cached, new], 2)], merged_shape=merged_shape)

        scales = g.input(f"{name}_scale_{layer_index}", (self.sessions, kv_heads, 1, _SLOTS), resizable=[*free_axes, 3])
        peaks = g.reduce("REDUCE_MAX", g.unary("ABS", new)) + SMALLEST_SCALE
        joined = g.to_float(g.concat([cached, g.to_int8(new / peaks)], 2))
        if self.rows > 1:
            peaks = peaks.reshape(self.signature.sessions or -1, kv_heads, 1, self.signature.rows or -1)
        return Rows([joined], g.concat([scales, peaks], 3), merged_shape=merged_shape)

    def append(self, layer_index: int, k: Tensor, v: Tensor) -> None:
        """Makes a layer's new rows outputs of the signature."""
        self._new_rows["k", layer_index] = k
        self._new_rows["v", layer_index] = v

    def finish(self) -> None:
        """One output for each state, [rows, keys then values, heads, head_dim]: LiteRT takes time for every tensor."""
        for index, (form, layers) in enumerate(self.layout.layers_by_form.items()):
            rows = self.graph.concat([self._new_rows[kind, layer] for kind in "kv" for layer in layers], 1)
            rows = rows.reshape(-1, 2 * len(layers), form.heads, form.head_size)
            self.graph.output(f"new_{self.prefix}kv_{index}", rows, resizable=[0])
        self._recurrent.finish()


def lower_step(lowering: Lowering, network: TextNetwork, state: HostState, drafter: Drafter | None) -> Graph:
    """The layers. `state` is for the model's own KV cache."""
    graph = lowering.graph
    graph.output("hidden", lowering.run(network.hidden, state), resizable=[0])
    state.finish()
    if network.captures:
        graph.output("captures", lowering.run(network.captures, state), resizable=[0])
    if drafter:
        state = HostState(graph, drafter.cache, state.signature, DRAFTER)
        for index, (keys, values) in enumerate(network.draft_contexts()):
            state.append(index, lowering.run(keys, state), lowering.run(values, state))
        state.finish()
    return graph


def lower_head(lowering: Lowering, network: TextNetwork) -> Graph:
    graph = lowering.graph
    lowering.values[network.hidden] = graph.input("hidden", (1, network.hidden.width), resizable=[0])
    graph.output("logits", lowering.run(network.logits, State()), resizable=[0])
    return graph


def draft_signature(drafter: Drafter) -> Signature:
    return Signature(sessions=None, rows=drafter.block)


def lower_draft(lowering: Lowering, network: TextNetwork, state: HostState) -> Graph:
    """A drafter's block. `state` is for its KV cache."""
    for name, node in network.draft.items():
        lowering.graph.output(name, lowering.run(node, state), resizable=[0])
    return lowering.graph


def lower(network: TextNetwork, weights: Weights, layout: CacheLayout, drafter: Drafter | None) -> list[Graph]:
    graphs = []
    for name, signature in SIGNATURES.items():
        lowering = Lowering(name, network, weights)
        graphs.append(lower_step(lowering, network, HostState(lowering.graph, layout, signature), drafter))
    graphs.append(lower_head(Lowering(HEAD, network, weights), network))
    if drafter:
        lowering = Lowering("draft", network, weights)
        state = HostState(lowering.graph, drafter.cache, draft_signature(drafter), DRAFTER)
        graphs.append(lower_draft(lowering, network, state))
    return graphs
