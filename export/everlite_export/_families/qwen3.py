"""Qwen3: each head's queries and keys are normalised before they are rotated."""

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families.parts import finish, gated_mlp, qkv, sizes
from everlite_export._families.qwen2 import DEFAULTS, qwen_windows
from everlite_export._families.rotary import rotary


def build(m: Decoder, c: Config) -> Network:
    s = sizes(c, head_dim=128, **DEFAULTS)
    angles, spans, bias = rotary(c, s.head, s.limit), qwen_windows(c, s.layers), c.flag("attention_bias")
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocabulary, s.width)
    for layer, span in zip(s.layer_names, spans, strict=True):
        q, k, v = qkv(m, s, m.norm(x, f"{layer}.input_layernorm", s.epsilon), f"{layer}.self_attn", bias)
        q = m.rope(m.norm(q, f"{layer}.self_attn.q_norm", s.epsilon, s.head), angles, s.head)
        k = m.rope(m.norm(k, f"{layer}.self_attn.k_norm", s.epsilon, s.head), angles, s.head)
        x += m.linear(m.attend(q, k, v, s.head, window=span), f"{layer}.self_attn.o_proj", s.width, bias)
        x += gated_mlp(m, s, m.norm(x, f"{layer}.post_attention_layernorm", s.epsilon), f"{layer}.mlp")
    return finish(m, s, x)
