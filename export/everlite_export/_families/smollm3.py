"""SmolLM3: some layers have no rotary positions."""

from everlite_export import nn


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, num_key_value_heads=4, max_position_embeddings=32768, tie_word_embeddings=True)
    rotary = nn.rotary(c, s.head_dim, s.max_position, theta=2e6)
    interval = c.integer("no_rope_layer_interval", 4)
    pattern = [int((i + 1) % interval > 0) for i in range(s.num_layers)]
    rotates = c.each("no_rope_layers", s.num_layers, pattern, (0, 1))  # despite its name, a 1 does rotate
    sliding = c.flag("use_sliding_window") and nn.window(c) is not None
    windows = nn.windows(c, nn.window(c), [sliding and not rotated for rotated in rotates])
    attention_bias = c.flag("attention_bias")
    mlp_bias = c.flag("mlp_bias")
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocab_size, s.hidden_size)
    for layer, rotated, window in zip(s.layer_names, rotates, windows, strict=True):
        h = m.rms_norm(x, f"{layer}.input_layernorm", s.eps)
        q, k, v = nn.qkv(m, s, h, f"{layer}.self_attn", attention_bias)
        if rotated:
            q = m.rope(q, rotary, s.head_dim)
            k = m.rope(k, rotary, s.head_dim)
        h = m.attend(q, k, v, s.head_dim, window=window)
        x += m.linear(h, f"{layer}.self_attn.o_proj", s.hidden_size, attention_bias)
        h = m.rms_norm(x, f"{layer}.post_attention_layernorm", s.eps)
        x += nn.gated_mlp(m, s, h, f"{layer}.mlp", mlp_bias)
        m.end_layer(x)
    return nn.finish(m, s, x)
