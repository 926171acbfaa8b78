"""Mistral: Llama without biases, and with one window for all layers or for those that `layer_types` names."""

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families.parts import finish, gated_mlp, qkv, sizes, window, windows
from everlite_export._families.rotary import rotary


def build(m: Decoder, c: Config) -> Network:
    s = sizes(c, num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    angles = rotary(c, s.head, s.limit)
    spans = windows(c, window(c), [window(c) is not None] * s.layers)
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocabulary, s.width)
    for layer, span in zip(s.layer_names, spans, strict=True):
        q, k, v = qkv(m, s, m.norm(x, f"{layer}.input_layernorm", s.epsilon), f"{layer}.self_attn")
        a = m.attend(m.rope(q, angles, s.head), m.rope(k, angles, s.head), v, s.head, window=span)
        x += m.linear(a, f"{layer}.self_attn.o_proj", s.width)
        x += gated_mlp(m, s, m.norm(x, f"{layer}.post_attention_layernorm", s.epsilon), f"{layer}.mlp")
    return finish(m, s, x)
