"""What Gemma 3n and Gemma 4 share: late layers that borrow keys and values, and a second embedding for each layer."""

from dataclasses import dataclass

from everlite import Rotary
from everlite_export import nn

SLIDING = "sliding_attention"
FULL = "full_attention"


@dataclass(frozen=True)
class Heads:
    """One layer's attention."""

    window: int | None
    rotary: Rotary
    head_dim: int
    kv_heads: int
    values_are_keys: bool = False  # before their norms


class Attention:
    """Each of the last layers reads the KV cache of the last earlier layer with its window."""

    def __init__(self, m: nn.Builder, c: nn.Config, s: nn.Sizes, layers: list[Heads]) -> None:
        self.first_borrower = s.num_layers - c.integer("num_kv_shared_layers", 0, low=0)
        self._m = m
        self._s = s
        self._layers = layers
        self._bias = c.flag("attention_bias")
        self._latest: dict[int | None, tuple[nn.Node, nn.Node]] = {}  # keys and values, by window
        if {heads.window for heads in layers[: max(0, self.first_borrower)]} != {heads.window for heads in layers}:
            raise c.refuse("num_kv_shared_layers", "few enough to leave a layer of each type with keys of its own")

    def _keys_and_values(self, h: nn.Node, name: str, heads: Heads) -> tuple[nn.Node, nn.Node]:
        m = self._m
        width = heads.kv_heads * heads.head_dim
        k = m.linear(h, f"{name}.k_proj", width, self._bias)
        v = k if heads.values_are_keys else m.linear(h, f"{name}.v_proj", width, self._bias)
        k = m.rope(m.rms_norm(k, f"{name}.k_norm", self._s.eps, heads.head_dim), heads.rotary, heads.head_dim)
        return k, m.normalise(v, self._s.eps, heads.head_dim)

    def build(self, h: nn.Node, name: str, index: int) -> nn.Node:
        m = self._m
        s = self._s
        heads = self._layers[index]
        q = m.linear(h, f"{name}.q_proj", s.q_size // s.head_dim * heads.head_dim, self._bias)
        q = m.rope(m.rms_norm(q, f"{name}.q_norm", s.eps, heads.head_dim), heads.rotary, heads.head_dim)
        if index < self.first_borrower:
            self._latest[heads.window] = self._keys_and_values(h, name, heads)
        else:
            m.leave_out(f"{name}.[kv]_*")  # the published checkpoints have them, though nothing reads them
        result = m.attend(q, *self._latest[heads.window], heads.head_dim, scale=1, window=heads.window)
        return m.linear(result, f"{name}.o_proj", s.hidden_size, self._bias)


class PerLayerInputs:
    """For each layer, a row of a second table and a projection of the token's embedding."""

    def __init__(self, m: nn.Builder, c: nn.Config, s: nn.Sizes) -> None:
        self.size = c.integer("hidden_size_per_layer_input", 256, low=0)
        self._m = m
        self._s = s
        self._table_rows = c.integer("vocab_size_per_layer_input", 262144, low=0)
        self._inputs: list[nn.Node] = []

    def read(self, embedding: nn.Node) -> None:
        m = self._m
        width = self._s.num_layers * self.size
        looked_up = m.scale(m.look_up("model.embed_tokens_per_layer", self._table_rows, width), self.size**0.5)
        projected = m.scale(m.linear(embedding, "model.per_layer_model_projection", width), embedding.width**-0.5)
        projected = m.rms_norm(projected, "model.per_layer_projection_norm", self._s.eps, self.size)
        self._inputs = m.split(m.scale(projected + looked_up, 0.5**0.5), [self.size] * self._s.num_layers)

    def branch(self, x: nn.Node, layer: str, index: int) -> nn.Node:
        m = self._m
        gate = m.activate(m.linear(x, f"{layer}.per_layer_input_gate", self.size), self._s.activation)
        h = m.linear(gate * self._inputs[index], f"{layer}.per_layer_projection", x.width)
        return m.rms_norm(h, f"{layer}.post_per_layer_input_norm", self._s.eps)
