"""The sizes and sublayers that most families share."""

from dataclasses import dataclass
from typing import Literal

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network, Node

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    width: int
    inner: int  # of the feed-forward sublayer
    layers: int
    head: int  # channels in one head
    queries: int  # channels in all query heads
    keys: int  # channels in all key heads
    epsilon: float
    limit: int  # the longest context
    activation: Literal["silu", "gelu_tanh"]
    tied: bool

    @property
    def layer_names(self) -> list[str]:
        return [f"model.layers.{i}" for i in range(self.layers)]


def sizes(c: Config, activation_key: str = "hidden_act", /, **defaults: object) -> Sizes:
    """`defaults` are the family's values for options that config.json leaves out, where they differ from Llama's."""
    c.values = defaults | c.values
    width, heads = c.integer("hidden_size", high=1 << 16), c.integer("num_attention_heads", high=1024)
    head = c.integer("head_dim", width // heads, high=4096)
    return Sizes(
        vocabulary=c.integer("vocab_size", high=1 << 22),
        width=width,
        inner=c.integer("intermediate_size"),
        layers=c.integer("num_hidden_layers", high=1024),
        head=head,
        queries=heads * head,
        keys=c.integer("num_key_value_heads", heads) * head,
        epsilon=c.number("rms_norm_eps", 1e-6),
        limit=c.integer("max_position_embeddings", 2048),
        activation=_ACTIVATIONS[c.choice(activation_key, _ACTIVATIONS, "silu")],
        tied=c.flag("tie_word_embeddings"),
    )


def window(c: Config) -> int | None:
    return None if c.get("sliding_window") is None else c.integer("sliding_window")


def windows(c: Config, span: int | None, sliding: list[bool]) -> list[int | None]:
    """Each layer's window. `sliding` is the family's own pattern, for a config.json that has no `layer_types`."""
    kinds = ["full_attention", "sliding_attention"]
    chosen = c.each("layer_types", len(sliding), [kinds[slides] for slides in sliding], kinds)
    if span is None and kinds[1] in chosen:
        raise c.refuse("layer_types", "sliding layers only together with a sliding_window that is in use")
    return [span if kind == kinds[1] else None for kind in chosen]


def qkv(m: Decoder, s: Sizes, h: Node, name: str, bias: bool = False) -> list[Node]:
    widths = {"q_proj": s.queries, "k_proj": s.keys, "v_proj": s.keys}
    return [m.linear(h, f"{name}.{part}", width, bias) for part, width in widths.items()]


def gated_mlp(m: Decoder, s: Sizes, h: Node, name: str, bias: bool = False) -> Node:
    gate, up = (m.linear(h, f"{name}.{part}", s.inner, bias) for part in ("gate_proj", "up_proj"))
    return m.linear(m.activate(gate, s.activation) * up, f"{name}.down_proj", s.width, bias)


def finish(m: Decoder, s: Sizes, x: Node) -> Network:
    return m.finish(x, m.head(m.norm(x, "model.norm", s.epsilon), "lm_head", s.tied), s.limit)
