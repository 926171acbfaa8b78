"""Llama 2 and 3, SmolLM2, TinyLlama and their kin."""

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families.parts import finish, gated_mlp, qkv, sizes
from everlite_export._families.rotary import rotary


def build(m: Decoder, c: Config) -> Network:
    s = sizes(c)
    angles = rotary(c, s.head, s.limit)
    attention_bias, mlp_bias = c.flag("attention_bias"), c.flag("mlp_bias")
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocabulary, s.width)
    for layer in s.layer_names:
        q, k, v = qkv(m, s, m.norm(x, f"{layer}.input_layernorm", s.epsilon), f"{layer}.self_attn", attention_bias)
        a = m.attend(m.rope(q, angles, s.head), m.rope(k, angles, s.head), v, s.head)
        x += m.linear(a, f"{layer}.self_attn.o_proj", s.width, attention_bias)
        x += gated_mlp(m, s, m.norm(x, f"{layer}.post_attention_layernorm", s.epsilon), f"{layer}.mlp", mlp_bias)
    return finish(m, s, x)
