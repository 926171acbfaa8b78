"""LFM2 and LFM2.5: most layers mix tokens with a short gated convolution, and the rest with Qwen3's attention."""

import dataclasses
import math
from collections.abc import Callable

from everlite_export import nn

_DEFAULTS = {"vocab_size": 65536, "num_key_value_heads": 8, "max_position_embeddings": 128000}
# Liquid AI's training code writes these, and transformers reads none of them.
_TRAINING_OPTIONS = [
    "block_dim", "block_mlp_init_scale", "block_norm_eps", "block_out_init_scale", "block_use_swiglu",
    "block_use_xavier_init", "conv_dim", "conv_dim_out", "conv_use_xavier_init", "num_heads", "use_pos_enc",
]  # fmt: skip

FeedForward = Callable[[nn.Node, str, int], nn.Node]  # of the normalised rows, the module's name and the layer's index


def sizes(c: nn.Config, **defaults: object) -> nn.Sizes:
    c.ignore(*_TRAINING_OPTIONS)
    s = nn.sizes(c, **_DEFAULTS | {"tie_word_embeddings": True} | defaults)
    tied = c.flag("tie_embedding", s.tie_word_embeddings)
    return dataclasses.replace(s, eps=c.number("norm_eps", s.eps), tie_word_embeddings=tied)


def short_convolution(m: nn.Builder, h: nn.Node, name: str, taps: int, bias: bool) -> nn.Node:
    b, c, x = m.fused_linear(h, f"{name}.in_proj", [h.width] * 3, bias)
    return m.linear(c * m.convolve(b * x, f"{name}.conv", taps, bias), f"{name}.out_proj", h.width, bias)


def mlp(m: nn.Builder, h: nn.Node, name: str, size: int) -> nn.Node:
    gate = m.linear(h, f"{name}.w1", size)
    up = m.linear(h, f"{name}.w3", size)
    return m.linear(m.activate(gate, "silu") * up, f"{name}.w2", h.width)


def finish(m: nn.Builder, s: nn.Sizes, x: nn.Node) -> nn.TextNetwork:
    logits = m.head(m.rms_norm(x, "model.embedding_norm", s.eps), "lm_head", s.tie_word_embeddings)
    return m.finish(logits, s.max_position)


def build_layers(m: nn.Builder, c: nn.Config, s: nn.Sizes, feed_forward: FeedForward) -> nn.TextNetwork:
    rotary = nn.rotary(c, s.head_dim, s.max_position, theta=1e6)
    attending = c.indices("full_attn_idxs", range(s.num_layers))
    pattern = ["full_attention" if index in attending else "conv" for index in range(s.num_layers)]
    layer_types = c.each("layer_types", s.num_layers, pattern, ["full_attention", "conv"])
    taps = c.integer("conv_L_cache", 3, low=2, high=64)
    conv_bias = c.flag("conv_bias")
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocab_size, s.hidden_size)
    for index, layer in enumerate(s.layer_names):
        h = m.rms_norm(x, f"{layer}.operator_norm", s.eps)
        if layer_types[index] == "conv":
            x += short_convolution(m, h, f"{layer}.conv", taps, conv_bias)
        else:
            q, k, v = nn.qkv(m, s, h, f"{layer}.self_attn")
            q = m.rope(m.rms_norm(q, f"{layer}.self_attn.q_layernorm", s.eps, s.head_dim), rotary, s.head_dim)
            k = m.rope(m.rms_norm(k, f"{layer}.self_attn.k_layernorm", s.eps, s.head_dim), rotary, s.head_dim)
            x += m.linear(m.attend(q, k, v, s.head_dim), f"{layer}.self_attn.out_proj", s.hidden_size)
        x += feed_forward(m.rms_norm(x, f"{layer}.ffn_norm", s.eps), f"{layer}.feed_forward", index)
        m.end_layer(x)
    return finish(m, s, x)


def _mlp_size(c: nn.Config, s: nn.Sizes) -> int:
    """As in Llama's original code, the config gives the size that an MLP with no gate would have."""
    size = c.integer("block_ff_dim", s.intermediate_size)
    multiple = c.integer("block_multiple_of", 256)
    multiplier = c.number("block_ffn_dim_multiplier", 1)
    if not c.flag("block_auto_adjust_ff_dim", True):
        return size
    size = 2 * size // 3
    if c.values.get("block_ffn_dim_multiplier", 1) is None:
        return size
    return multiple * math.ceil(int(multiplier * size) / multiple)


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = sizes(c, intermediate_size=12288, rms_norm_eps=1e-5)
    size = _mlp_size(c, s)
    return build_layers(m, c, s, lambda h, name, _: mlp(m, h, name, size))
