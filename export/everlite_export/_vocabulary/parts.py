"""The sizes and sublayers that Llama's descendants share."""

from dataclasses import dataclass

from everlite_export._checkpoint.config import Config
from everlite_export._ops import ActivationKind, Node
from everlite_export._ops.network import TextNetwork
from everlite_export._vocabulary.builder import Builder

_ACTIVATIONS: dict[str, ActivationKind] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_FULL = "full_attention"
_SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Sizes:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    head_dim: int
    q_size: int  # channels in all query heads
    kv_size: int  # channels in all key heads
    eps: float
    max_position: int
    activation: ActivationKind
    tie_word_embeddings: bool

    @property
    def layer_names(self) -> list[str]:
        return [f"model.layers.{i}" for i in range(self.num_layers)]


def sizes(c: Config, activation_key: str = "hidden_act", /, **defaults: object) -> Sizes:
    """`defaults` are the family's values for options that config.json leaves out, where they differ from Llama's."""
    c.values = defaults | c.values
    hidden_size = c.integer("hidden_size", high=1 << 16)
    num_heads = c.integer("num_attention_heads", high=1024)
    head_dim = c.integer("head_dim", hidden_size // num_heads, high=4096)
    return Sizes(
        vocab_size=c.integer("vocab_size", high=1 << 22),
        hidden_size=hidden_size,
        intermediate_size=c.integer("intermediate_size"),
        num_layers=c.integer("num_hidden_layers", high=1024),
        head_dim=head_dim,
        q_size=num_heads * head_dim,
        kv_size=c.integer("num_key_value_heads", num_heads) * head_dim,
        eps=c.number("rms_norm_eps", 1e-6),
        max_position=c.integer("max_position_embeddings", 2048),
        activation=_ACTIVATIONS[c.choice(activation_key, _ACTIVATIONS, "silu")],
        tie_word_embeddings=c.flag("tie_word_embeddings"),
    )


def window(c: Config) -> int | None:
    """`sliding_window`, which may be null."""
    if c.get("sliding_window") is None:
        return None
    return c.integer("sliding_window")


def windows(c: Config, size: int | None, sliding: list[bool]) -> list[int | None]:
    """Each layer's window. `sliding` is the family's own pattern, for a config.json that has no `layer_types`."""
    pattern = [_SLIDING if slides else _FULL for slides in sliding]
    layer_types = c.each("layer_types", len(pattern), pattern, [_FULL, _SLIDING])
    if size is None and _SLIDING in layer_types:
        raise c.refuse("layer_types", "sliding layers only together with a sliding_window that is in use")
    by_type = {_FULL: None, _SLIDING: size}
    return [by_type[layer_type] for layer_type in layer_types]


def qkv(m: Builder, s: Sizes, h: Node, name: str, bias: bool = False) -> list[Node]:
    widths = {"q_proj": s.q_size, "k_proj": s.kv_size, "v_proj": s.kv_size}
    return [m.linear(h, f"{name}.{part}", width, bias) for part, width in widths.items()]


def gated_mlp(m: Builder, s: Sizes, h: Node, name: str, bias: bool = False) -> Node:
    gate = m.linear(h, f"{name}.gate_proj", s.intermediate_size, bias)
    up = m.linear(h, f"{name}.up_proj", s.intermediate_size, bias)
    return m.linear(m.activate(gate, s.activation) * up, f"{name}.down_proj", s.hidden_size, bias)


def finish(m: Builder, s: Sizes, x: Node) -> TextNetwork:
    """The final norm and the head, under Llama's names."""
    logits = m.head(m.rms_norm(x, "model.norm", s.eps), "lm_head", s.tie_word_embeddings)
    return m.finish(logits, s.max_position)
