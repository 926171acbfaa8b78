"""Mistral: Llama without biases, and with one window for all layers or for those that `layer_types` names."""

from everlite_export import nn


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    rotary = nn.rotary(c, s.head_dim, s.max_position)
    sliding_window = nn.window(c)
    windows = nn.windows(c, sliding_window, [sliding_window is not None] * s.num_layers)
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocab_size, s.hidden_size)
    for layer, window in zip(s.layer_names, windows, strict=True):
        h = m.rms_norm(x, f"{layer}.input_layernorm", s.eps)
        q, k, v = nn.qkv(m, s, h, f"{layer}.self_attn")
        q = m.rope(q, rotary, s.head_dim)
        k = m.rope(k, rotary, s.head_dim)
        h = m.attend(q, k, v, s.head_dim, window=window)
        x += m.linear(h, f"{layer}.self_attn.o_proj", s.hidden_size)
        h = m.rms_norm(x, f"{layer}.post_attention_layernorm", s.eps)
        x += nn.gated_mlp(m, s, h, f"{layer}.mlp")
        m.end_layer(x)
    return nn.finish(m, s, x)
