"""Llama 2 and 3, SmolLM2, TinyLlama and their kin."""

from everlite_export import nn


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c)
    rotary = nn.rotary(c, s.head_dim, s.max_position)
    attention_bias = c.flag("attention_bias")
    mlp_bias = c.flag("mlp_bias")
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocab_size, s.hidden_size)
    for layer in s.layer_names:
        h = m.rms_norm(x, f"{layer}.input_layernorm", s.eps)
        q, k, v = nn.qkv(m, s, h, f"{layer}.self_attn", attention_bias)
        q = m.rope(q, rotary, s.head_dim)
        k = m.rope(k, rotary, s.head_dim)
        h = m.attend(q, k, v, s.head_dim)
        x += m.linear(h, f"{layer}.self_attn.o_proj", s.hidden_size, attention_bias)
        h = m.rms_norm(x, f"{layer}.post_attention_layernorm", s.eps)
        x += nn.gated_mlp(m, s, h, f"{layer}.mlp", mlp_bias)
        m.end_layer(x)
    return nn.finish(m, s, x)
