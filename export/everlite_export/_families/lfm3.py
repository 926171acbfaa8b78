"""LFM3: LFM2 with sliding layers, a gate on each head of attention, and norms after the sublayers too."""

from everlite_export import nn
from everlite_export._families import lfm2

_DEFAULTS = {
    "vocab_size": 128000,
    "intermediate_size": 7680,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "sliding_window": 256,
    "rms_norm_eps": 1e-5,
}
_ROTARY = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
}


def _usual_type(index: int) -> str:
    if index % 4 == 2:
        return "full_attention"
    return "sliding_attention" if index % 4 == 0 and index > 0 else "conv"


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = lfm2.sizes(c, **_DEFAULTS)
    layer_types = c.each("layer_types", s.num_layers, list(map(_usual_type, range(s.num_layers))), ["conv", *_ROTARY])
    rotaries = nn.rotaries_by_type(c, _ROTARY, dict.fromkeys(_ROTARY, s.head_dim), s.max_position)
    windows = {"sliding_attention": nn.window(c), "full_attention": None}
    taps = c.integer("conv_L_cache", 7, low=2, high=64)
    conv_bias = c.flag("conv_bias")
    attention_bias = c.flag("attention_bias")
    gated = c.flag("use_attention_gate", True)
    sandwich = c.flag("use_sandwich_norm", True)
    c.warn_of_unread()

    def attention(h: nn.Node, name: str, layer_type: str) -> nn.Node:
        q, k, v = nn.qkv(m, s, h, name, attention_bias)
        q = m.rope(m.rms_norm(q, f"{name}.q_norm", s.eps, s.head_dim), rotaries[layer_type], s.head_dim)
        k = m.rope(m.rms_norm(k, f"{name}.k_norm", s.eps, s.head_dim), rotaries[layer_type], s.head_dim)
        result = m.attend(q, k, v, s.head_dim, window=windows[layer_type])
        if gated:
            result *= m.activate(m.linear(h, f"{name}.g_proj", s.q_size // s.head_dim), "sigmoid")
        return m.linear(result, f"{name}.o_proj", s.hidden_size, attention_bias)

    def after(h: nn.Node, name: str) -> nn.Node:
        return m.rms_norm(h, name, s.eps) if sandwich else h

    x = m.embed("model.embed_tokens", s.vocab_size, s.hidden_size)
    for layer, layer_type in zip(s.layer_names, layer_types, strict=True):
        h = m.rms_norm(x, f"{layer}.operator_norm", s.eps)
        if layer_type == "conv":
            h = lfm2.short_convolution(m, h, f"{layer}.conv", taps, conv_bias)
        else:
            h = attention(h, f"{layer}.self_attn", layer_type)
        x += after(h, f"{layer}.post_operator_norm")
        h = lfm2.mlp(m, m.rms_norm(x, f"{layer}.ffn_norm", s.eps), f"{layer}.feed_forward", s.intermediate_size)
        x += after(h, f"{layer}.post_ffn_norm")
        m.end_layer(x)
    return lfm2.finish(m, s, x)
