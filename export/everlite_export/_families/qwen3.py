"""Qwen3: each head's queries and keys are normalised before they are rotated."""

from collections.abc import Callable

from everlite_export import nn
from everlite_export._families.qwen2 import DEFAULTS, qwen_windows


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, head_dim=128, **DEFAULTS)
    return nn.finish(m, s, _dense_layers(m, c, s))


def build_encoder(m: nn.Builder, c: nn.Config) -> nn.EncoderNetwork:
    """Qwen3-Embedding, which stays causal."""
    s = nn.sizes(c, head_dim=128, **DEFAULTS)
    x = m.rms_norm(_dense_layers(m, c, s), "model.norm", s.eps)
    m.leave_out("lm_head.*")
    return m.finish_encoder(x, s.max_position)


def _dense_layers(m: nn.Builder, c: nn.Config, s: nn.Sizes) -> nn.Node:
    return build_layers(m, c, s, qwen_windows(c, s.num_layers), lambda h, name, _: nn.gated_mlp(m, s, h, name))


def build_layers(
    m: nn.Builder, c: nn.Config, s: nn.Sizes, windows: list[int | None], mlp: Callable[[nn.Node, str, int], nn.Node]
) -> nn.Node:
    """`mlp` takes the normalised rows, the module's name and the layer's index."""
    rotary = nn.rotary(c, s.head_dim, s.max_position)
    attention_bias = c.flag("attention_bias")
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocab_size, s.hidden_size)
    for index, layer in enumerate(s.layer_names):
        h = m.rms_norm(x, f"{layer}.input_layernorm", s.eps)
        q, k, v = nn.qkv(m, s, h, f"{layer}.self_attn", attention_bias)
        q = m.rope(m.rms_norm(q, f"{layer}.self_attn.q_norm", s.eps, s.head_dim), rotary, s.head_dim)
        k = m.rope(m.rms_norm(k, f"{layer}.self_attn.k_norm", s.eps, s.head_dim), rotary, s.head_dim)
        h = m.attend(q, k, v, s.head_dim, window=windows[index])
        x += m.linear(h, f"{layer}.self_attn.o_proj", s.hidden_size, attention_bias)
        h = m.rms_norm(x, f"{layer}.post_attention_layernorm", s.eps)
        x += mlp(h, f"{layer}.mlp", index)
        m.end_layer(x)
    return x
