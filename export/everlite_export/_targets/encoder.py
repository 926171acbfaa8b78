"""Attention that keeps no cache, for encoders. The runtime says which of a step's rows see each other."""

from everlite.format.layout import CacheLayout, Form
from everlite_export._targets.attention import Rows, attention
from everlite_export._targets.cpu import HostState
from everlite_export._targets.fused import ANY_ROWS, FusedState
from everlite_export._tflite.graph import Graph, Tensor


class PortableEncoderState(HostState):
    """Takes `mask_b` [1, 1, rows, rows] for each form of layer, unless all rows always see all."""

    def __init__(self, graph: Graph, layout: CacheLayout, masked: bool = True) -> None:
        super().__init__(graph, layout, ANY_ROWS)
        self._masked = masked

    def new_mask(self, form: Form) -> Tensor:
        index = list(self.layout.layers_by_form).index(form)
        return self.graph.input(f"mask_{index}", (1, 1, self.rows, self.rows), resizable=[2, 3])

    def attend(self, layer_index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        form = self.forms[layer_index]
        queries, keys, values = (self._by_kv_head(x, form) for x in (q, k, v))
        mask = (lambda: self.mask(form)) if self._masked else None
        result = attention(queries, Rows([keys]), Rows([values]), mask)
        return result.transpose(2, 0, 1, 3).reshape(-1, q.shape[1])

    def _by_kv_head(self, x: Tensor, form: Form) -> Tensor:
        """[kv_heads, group, rows, head_dim]."""
        return x.reshape(-1, form.heads, self.group_size(x, form), form.head_size).transpose(1, 2, 0, 3)


class FusedEncoderState(FusedState):
    """For the states that `uncached_states` gives, the first of which is `first_state` in the manifest."""

    def __init__(self, graph: Graph, layout: CacheLayout, first_state: int = 0) -> None:
        super().__init__(graph, layout, ANY_ROWS, "", first_state)
        self._places = {layer: (state, 0) for layer, (state, _) in self._places.items()}
