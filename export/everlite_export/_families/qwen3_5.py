"""Qwen3.5 text: three layers in four are gated delta rules, and the fourth is attention with a gate on its result."""

import functools
from dataclasses import dataclass

import numpy as np

from everlite_export import nn

_DEFAULTS = {
    "vocab_size": 248320,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}
_UNIT_EPSILON = 1e-6  # added to the squared length of a query or key


@dataclass(frozen=True)
class _DeltaRule:
    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int

    def build(self, m: nn.Builder, s: nn.Sizes, h: nn.Node, name: str) -> nn.Node:
        widths = [self.key_heads * self.key_size] * 2 + [self.heads * self.value_size]
        mixed = m.convolve(m.linear(h, f"{name}.in_proj_qkv", sum(widths)), f"{name}.conv1d", self.taps)
        q, k, v = m.split(m.activate(mixed, s.activation), widths)
        # Both get the length 1, and the queries also attention's usual scale.
        q = m.scale(m.normalise(q, _UNIT_EPSILON / self.key_size, self.key_size), 1 / self.key_size)
        k = m.scale(m.normalise(k, _UNIT_EPSILON / self.key_size, self.key_size), self.key_size**-0.5)
        beta = m.activate(m.exact(m.linear(h, f"{name}.in_proj_b", self.heads)), "sigmoid")
        dt = m.shift(m.exact(m.linear(h, f"{name}.in_proj_a", self.heads)), m.tensor(f"{name}.dt_bias", self.heads))
        g = m.scale(m.activate(dt, "softplus"), -np.exp(m.tensor(f"{name}.A_log", self.heads)))
        result = m.rms_norm(m.scan(q, k, v, g, self.key_size, beta), f"{name}.norm", s.eps, self.value_size)
        gate = m.activate(m.linear(h, f"{name}.in_proj_z", result.width), "silu")
        return m.linear(gate * result, f"{name}.out_proj", s.hidden_size)


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, **_DEFAULTS)
    options = nn.rotary_options(c)
    options.ignore("mrope_section", "mrope_interleaved")  # a token of text has one position on all three axes
    rotary = nn.rotary_from_options(options, s.head_dim, s.max_position, partial=True)
    period = c.integer("full_attention_interval", 4)
    pattern = ["linear_attention" if (index + 1) % period else "full_attention" for index in range(s.num_layers)]
    layer_types = c.each("layer_types", s.num_layers, pattern, ["linear_attention", "full_attention"])
    delta_rule = _DeltaRule(
        key_heads=c.integer("linear_num_key_heads", 16),
        heads=c.integer("linear_num_value_heads", 32),
        key_size=c.integer("linear_key_head_dim", 128),
        value_size=c.integer("linear_value_head_dim", 128),
        taps=c.integer("linear_conv_kernel_dim", 4, low=2, high=64),
    )
    attention_bias = c.flag("attention_bias")
    c.choice("attn_output_gate", [True], True)
    c.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    c.warn_of_unread()

    norm = functools.partial(m.rms_norm, eps=s.eps, offset=1)

    def attention(h: nn.Node, name: str) -> nn.Node:
        q, gate = m.fused_linear(h, f"{name}.q_proj", [s.q_size] * 2, attention_bias, heads=s.q_size // s.head_dim)
        k = m.linear(h, f"{name}.k_proj", s.kv_size, attention_bias)
        v = m.linear(h, f"{name}.v_proj", s.kv_size, attention_bias)
        q = m.rope(norm(q, f"{name}.q_norm", size=s.head_dim), rotary, s.head_dim)
        k = m.rope(norm(k, f"{name}.k_norm", size=s.head_dim), rotary, s.head_dim)
        result = m.attend(q, k, v, s.head_dim) * m.activate(gate, "sigmoid")
        return m.linear(result, f"{name}.o_proj", s.hidden_size, attention_bias)

    x = m.embed("model.embed_tokens", s.vocab_size, s.hidden_size)
    for layer, layer_type in zip(s.layer_names, layer_types, strict=True):
        h = norm(x, f"{layer}.input_layernorm")
        if layer_type == "linear_attention":
            x += delta_rule.build(m, s, h, f"{layer}.linear_attn")
        else:
            x += attention(h, f"{layer}.self_attn")
        x += nn.gated_mlp(m, s, norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        m.end_layer(x)
    return m.finish(m.head(norm(x, "model.norm"), "lm_head", s.tie_word_embeddings), s.max_position)
