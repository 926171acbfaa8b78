"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and a window for the later layers if asked for."""

from everlite_export import nn

DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}


def qwen_windows(c: nn.Config, num_layers: int) -> list[int | None]:
    window = nn.window(c)
    first_sliding = c.integer("max_window_layers", 28, low=0)
    if not c.flag("use_sliding_window"):
        window = None
    return nn.windows(c, window, [window is not None and i >= first_sliding for i in range(num_layers)])


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, **DEFAULTS)
    rotary = nn.rotary(c, s.head_dim, s.max_position)
    windows = qwen_windows(c, s.num_layers)
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocab_size, s.hidden_size)
    for layer, window in zip(s.layer_names, windows, strict=True):
        h = m.rms_norm(x, f"{layer}.input_layernorm", s.eps)
        q, k, v = nn.qkv(m, s, h, f"{layer}.self_attn", bias=True)
        q = m.rope(q, rotary, s.head_dim)
        k = m.rope(k, rotary, s.head_dim)
        h = m.attend(q, k, v, s.head_dim, window=window)
        x += m.linear(h, f"{layer}.self_attn.o_proj", s.hidden_size)
        h = m.rms_norm(x, f"{layer}.post_attention_layernorm", s.eps)
        x += nn.gated_mlp(m, s, h, f"{layer}.mlp")
        m.end_layer(x)
    return nn.finish(m, s, x)
