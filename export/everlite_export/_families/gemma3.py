"""Gemma 3 text: sliding and global layers with their own rotary bases, and norms on both sides of each sublayer."""

import functools
from collections.abc import Callable

from everlite_export import nn

_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def rotary_options(c: nn.Config) -> list[nn.Config]:
    """Of the sliding layers, and of the global ones."""
    by_type = c.section("rope_parameters")
    sliding = by_type.section("sliding_attention")
    sliding.values = {"rope_theta": c.get("rope_local_base_freq", 1e4)} | sliding.values
    full = by_type.section("full_attention")
    full.values = {"rope_theta": c.get("rope_theta", 1e6)} | full.values | c.section("rope_scaling").values
    by_type.require_all_read()
    return [sliding, full]


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, "hidden_activation", **_DEFAULTS)
    cap = c.optional_number("final_logit_softcapping")
    logits = m.head(_hidden_states(m, c, s, nn.window(c), m.attend), "lm_head", s.tie_word_embeddings)
    return m.finish(m.softcap(logits, cap), s.max_position)


def build_encoder(m: nn.Builder, c: nn.Config) -> nn.EncoderNetwork:
    """EmbeddingGemma. A row of a sliding layer sees half the window on each side."""
    s = nn.sizes(c, "hidden_activation", **_DEFAULTS)
    c.ignore("final_logit_softcapping")
    window = nn.window(c)
    if c.flag("use_bidirectional_attention"):
        x = _hidden_states(m, c, s, window and window // 2 + 1, m.attend_all)
    else:
        x = _hidden_states(m, c, s, window, m.attend)
    m.leave_out("lm_head.*")
    return m.finish_encoder(x, s.max_position)


def _hidden_states(
    m: nn.Builder, c: nn.Config, s: nn.Sizes, window_size: int | None, attend: Callable[..., nn.Node]
) -> nn.Node:
    period = c.integer("sliding_window_pattern", 6)
    windows = nn.windows(c, window_size, [(i + 1) % period > 0 for i in range(s.num_layers)])
    sliding, full = (nn.rotary_from_options(options, s.head_dim, s.max_position) for options in rotary_options(c))
    scale = c.number("query_pre_attn_scalar", 256) ** -0.5
    attention_bias = c.flag("attention_bias")
    c.warn_of_unread()

    norm = functools.partial(m.rms_norm, eps=s.eps, offset=1)
    x = m.scale(m.embed("model.embed_tokens", s.vocab_size, s.hidden_size), s.hidden_size**0.5)
    for layer, window in zip(s.layer_names, windows, strict=True):
        rotary = sliding if window else full
        q, k, v = nn.qkv(m, s, norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", attention_bias)
        q = m.rope(norm(q, f"{layer}.self_attn.q_norm", size=s.head_dim), rotary, s.head_dim)
        k = m.rope(norm(k, f"{layer}.self_attn.k_norm", size=s.head_dim), rotary, s.head_dim)
        h = attend(q, k, v, s.head_dim, scale, window)
        h = m.linear(h, f"{layer}.self_attn.o_proj", s.hidden_size, attention_bias)
        x += norm(h, f"{layer}.post_attention_layernorm")
        h = nn.gated_mlp(m, s, norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp")
        x += norm(h, f"{layer}.post_feedforward_layernorm")
        m.end_layer(x)
    return norm(x, "model.norm")
