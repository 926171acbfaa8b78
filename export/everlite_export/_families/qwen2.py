"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and a window for the later layers if asked for."""

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families.parts import finish, gated_mlp, qkv, sizes, window, windows
from everlite_export._families.rotary import rotary

DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}


def qwen_windows(c: Config, layers: int) -> list[int | None]:
    span, first = window(c), c.integer("max_window_layers", 28, low=0)
    span = span if c.flag("use_sliding_window") else None
    return windows(c, span, [span is not None and i >= first for i in range(layers)])


def build(m: Decoder, c: Config) -> Network:
    s = sizes(c, **DEFAULTS)
    angles, spans = rotary(c, s.head, s.limit), qwen_windows(c, s.layers)
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocabulary, s.width)
    for layer, span in zip(s.layer_names, spans, strict=True):
        q, k, v = qkv(m, s, m.norm(x, f"{layer}.input_layernorm", s.epsilon), f"{layer}.self_attn", bias=True)
        a = m.attend(m.rope(q, angles, s.head), m.rope(k, angles, s.head), v, s.head, window=span)
        x += m.linear(a, f"{layer}.self_attn.o_proj", s.width)
        x += gated_mlp(m, s, m.norm(x, f"{layer}.post_attention_layernorm", s.epsilon), f"{layer}.mlp")
    return finish(m, s, x)
