"""Phi-3 and Phi-4-mini: fused projections, and rotary positions on part of each head."""

from everlite_export import nn


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
    rotary = nn.rotary(c, s.head_dim, s.max_position, partial=True, aliases={"su": "longrope", "yarn": "longrope"})
    window = nn.window(c)
    for key in ("full_attn_mod", "interpolate_factor"):  # Phi-4-mini has them, at the value that does nothing
        c.choice(key, [1], 1)
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocab_size, s.hidden_size)
    for layer in s.layer_names:
        h = m.rms_norm(x, f"{layer}.input_layernorm", s.eps)
        q, k, v = m.fused_linear(h, f"{layer}.self_attn.qkv_proj", [s.q_size, s.kv_size, s.kv_size])
        q = m.rope(q, rotary, s.head_dim)
        k = m.rope(k, rotary, s.head_dim)
        h = m.attend(q, k, v, s.head_dim, window=window)
        x += m.linear(h, f"{layer}.self_attn.o_proj", s.hidden_size)
        h = m.rms_norm(x, f"{layer}.post_attention_layernorm", s.eps)
        gate, up = m.fused_linear(h, f"{layer}.mlp.gate_up_proj", [s.intermediate_size] * 2)
        x += m.linear(m.activate(gate, s.activation) * up, f"{layer}.mlp.down_proj", s.hidden_size)
        m.end_layer(x)
    return nn.finish(m, s, x)
