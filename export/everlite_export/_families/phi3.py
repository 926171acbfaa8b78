"""Phi-3 and Phi-4-mini: fused projections, and rotary positions on part of each head."""

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families.parts import finish, sizes, window
from everlite_export._families.rotary import rotary


def build(m: Decoder, c: Config) -> Network:
    s = sizes(c, max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
    angles, span = rotary(c, s.head, s.limit, partial=True, aliases={"su": "longrope", "yarn": "longrope"}), window(c)
    for key in ("full_attn_mod", "interpolate_factor"):  # Phi-4-mini has them, at the value that does nothing
        c.choice(key, [1], 1)
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocabulary, s.width)
    for layer in s.layer_names:
        h = m.norm(x, f"{layer}.input_layernorm", s.epsilon)
        q, k, v = m.fused_linear(h, f"{layer}.self_attn.qkv_proj", [s.queries, s.keys, s.keys])
        a = m.attend(m.rope(q, angles, s.head), m.rope(k, angles, s.head), v, s.head, window=span)
        x += m.linear(a, f"{layer}.self_attn.o_proj", s.width)
        h = m.norm(x, f"{layer}.post_attention_layernorm", s.epsilon)
        gate, up = m.fused_linear(h, f"{layer}.mlp.gate_up_proj", [s.inner, s.inner])
        x += m.linear(m.activate(gate, s.activation) * up, f"{layer}.mlp.down_proj", s.width)
    return finish(m, s, x)
