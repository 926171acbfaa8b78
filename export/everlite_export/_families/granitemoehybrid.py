"""Granite 4: Granite's constants, with Mamba-2 in most layers, and a shared MLP beside any experts."""

import math
from dataclasses import dataclass

import numpy as np

from everlite_export import nn

_MAMBA = ["mamba", "linear_attention"]
_NO_LIMITS = [[0, math.inf], [0, {"__float__": "Infinity"}]]


@dataclass(frozen=True)
class _Mamba:
    inner_size: int
    heads: int
    groups: int
    state_size: int
    taps: int
    conv_bias: bool
    bias: bool

    @classmethod
    def read(cls, c: nn.Config, hidden_size: int) -> "_Mamba":
        inner_size = c.integer("mamba_expand", 2) * hidden_size
        heads = c.integer("mamba_n_heads", 128)
        c.choice("mamba_d_head", ["auto", inner_size // heads], "auto")
        c.choice("time_step_limit", _NO_LIMITS, _NO_LIMITS[0])
        c.ignore("mamba_chunk_size")
        return cls(
            inner_size=inner_size,
            heads=heads,
            groups=c.integer("mamba_n_groups", 1),
            state_size=c.integer("mamba_d_state", 256),
            taps=c.integer("mamba_d_conv", 4, low=2, high=64),
            conv_bias=c.flag("mamba_conv_bias", True),
            bias=c.flag("mamba_proj_bias"),
        )

    def build(self, m: nn.Builder, s: nn.Sizes, h: nn.Node, name: str) -> nn.Node:
        widths = [self.inner_size] + [self.groups * self.state_size] * 2
        gate, mixed, dt = m.fused_linear(h, f"{name}.in_proj", [self.inner_size, sum(widths), self.heads], self.bias)
        mixed = m.convolve(mixed, f"{name}.conv1d", self.taps, self.conv_bias)
        x, b, c = m.split(m.activate(mixed, s.activation), widths)
        dt = m.activate(m.shift(m.exact(dt), m.tensor(f"{name}.dt_bias", self.heads)), "softplus")
        g = m.scale(dt, -np.exp(m.tensor(f"{name}.A_log", self.heads)))
        y = m.scan(c, b, x * dt, g, self.state_size)
        y += m.scale(x, m.tensor(f"{name}.D", self.heads).repeat(self.inner_size // self.heads))
        y = m.normalise(m.activate(gate, "silu") * y, s.eps, self.inner_size // self.groups)
        y = m.scale(y, m.tensor(f"{name}.norm.weight", self.inner_size))
        return m.linear(y, f"{name}.out_proj", s.hidden_size, self.bias)


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, intermediate_size=11008)
    pattern = c.get("layers_block_type", ["mamba"] * s.num_layers)
    layer_types = c.each("layer_types", s.num_layers, pattern, [*_MAMBA, "attention", "full_attention"])
    mamba = _Mamba.read(c, s.hidden_size) if set(layer_types) & set(_MAMBA) else None
    c.ignore(*(key for key in c.values if key.startswith("mamba_")), "time_step_limit")
    rotary = nn.rotary(c, s.head_dim, s.max_position)
    rotates = c.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"
    attention_bias = c.flag("attention_bias")
    count = c.integer("num_local_experts", 8, low=0)
    routing = nn.Routing(c.integer("num_experts_per_tok", 2, low=0))
    shared_size = c.integer("shared_intermediate_size", 1024)
    embedding_multiplier = c.number("embedding_multiplier", 1)
    attention_multiplier = c.number("attention_multiplier", 1)
    residual_multiplier = c.number("residual_multiplier", 1)
    logits_scaling = c.number("logits_scaling", 1)
    c.choice("normalization_function", ["rmsnorm"], "rmsnorm")
    c.ignore("init_method")
    c.warn_of_unread()

    def attention(h: nn.Node, name: str) -> nn.Node:
        q, k, v = nn.qkv(m, s, h, name, attention_bias)
        if rotates:
            q = m.rope(q, rotary, s.head_dim)
            k = m.rope(k, rotary, s.head_dim)
        return m.linear(m.attend(q, k, v, s.head_dim, attention_multiplier), f"{name}.o_proj", h.width, attention_bias)

    def experts(h: nn.Node, name: str) -> nn.Node:
        router = f"{name}.router" if m.has(f"{name}.router.weight") else f"{name}.router.layer"
        return nn.experts(m, h, m.linear(h, router, count), name, s.intermediate_size, s.activation, routing)

    x = m.scale(m.embed("model.embed_tokens", s.vocab_size, s.hidden_size), embedding_multiplier)
    for layer, layer_type in zip(s.layer_names, layer_types, strict=True):
        h = m.rms_norm(x, f"{layer}.input_layernorm", s.eps)
        if mamba and layer_type in _MAMBA:
            x += m.scale(mamba.build(m, s, h, f"{layer}.mamba"), residual_multiplier)
        else:
            x += m.scale(attention(h, f"{layer}.self_attn"), residual_multiplier)
        h = m.rms_norm(x, f"{layer}.post_attention_layernorm", s.eps)
        if count:
            x += m.scale(experts(h, f"{layer}.block_sparse_moe"), residual_multiplier)
        gate, up = m.fused_linear(h, f"{layer}.shared_mlp.input_linear", [shared_size] * 2)
        h = m.linear(m.activate(gate, s.activation) * up, f"{layer}.shared_mlp.output_linear", s.hidden_size)
        x += m.scale(h, residual_multiplier)
        m.end_layer(x)
    logits = m.head(m.rms_norm(x, "model.norm", s.eps), "lm_head", s.tie_word_embeddings)
    return m.finish(m.scale(logits, 1 / logits_scaling), s.max_position)
