"""Gemma 4 text. Its global layers have larger heads than its sliding ones, and the largest size has experts."""

import dataclasses
import functools

from everlite_export import nn
from everlite_export._families.gemma_parts import FULL, SLIDING, Attention, Heads, PerLayerInputs

_DEFAULTS = {
    "vocab_size": 262144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_ROTARY = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def _global_heads(c: nn.Config, s: nn.Sizes, layer_types: list[str], values_are_keys: bool) -> tuple[int, int]:
    """Their size, and the number for keys. transformers writes them again for each layer."""
    kv_heads = s.kv_size // s.head_dim
    head_dim = c.integer("global_head_dim", 512, high=4096)
    global_kv_heads = c.integer("num_global_key_value_heads", kv_heads)
    if "per_layer_config" not in c.values:
        return head_dim, global_kv_heads if values_are_keys else kv_heads
    by_layer = c.section("per_layer_config")
    layers = {int(key) if key.isdecimal() else -1: by_layer.section(key) for key in by_layer.values}
    first = next(iter(layers.values()), by_layer)
    expected = {index: first.values for index, layer_type in enumerate(layer_types) if layer_type == FULL}
    if layers and {index: layer.values for index, layer in layers.items()} != expected:
        raise c.refuse("per_layer_config", "the same head_dim and num_key_value_heads for each global layer")
    heads = first.integer("head_dim", s.head_dim, high=4096), first.integer("num_key_value_heads", kv_heads)
    first.require_all_read()
    return heads


def _layers(c: nn.Config, s: nn.Sizes) -> list[Heads]:
    pattern = [SLIDING if (index + 1) % 6 else FULL for index in range(s.num_layers)]
    layer_types = [*c.each("layer_types", s.num_layers, pattern, [SLIDING, FULL])[:-1], FULL]
    values_are_keys = c.flag("attention_k_eq_v")
    head_dim, kv_heads = _global_heads(c, s, layer_types, values_are_keys)
    rotaries = nn.rotaries_by_type(c, _ROTARY, {SLIDING: s.head_dim, FULL: head_dim}, s.max_position)
    by_type = {
        SLIDING: Heads(c.integer("sliding_window", 512), rotaries[SLIDING], s.head_dim, s.kv_size // s.head_dim),
        FULL: Heads(None, rotaries[FULL], head_dim, kv_heads, values_are_keys),
    }
    return [by_type[layer_type] for layer_type in layer_types]


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, "hidden_activation", **_DEFAULTS)
    attention = Attention(m, c, s, _layers(c, s))
    per_layer = PerLayerInputs(m, c, s)
    borrowers = s
    if c.flag("use_double_wide_mlp"):
        borrowers = dataclasses.replace(s, intermediate_size=2 * s.intermediate_size)
    has_experts = c.flag("enable_moe_block")
    c.ignore("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size")
    if has_experts:
        count = c.integer("num_experts")
        routing = nn.Routing(c.integer("top_k_experts"))
        size = c.integer("moe_intermediate_size", c.get("expert_intermediate_size"))
    cap = c.optional_number("final_logit_softcapping")
    c.choice("use_bidirectional_attention", [None, False, "vision"])
    c.warn_of_unread()

    norm = functools.partial(m.rms_norm, eps=s.eps)

    def experts(x: nn.Node, layer: str) -> nn.Node:
        routed = m.scale(m.normalise(x, s.eps), m.tensor(f"{layer}.router.scale", x.width) * x.width**-0.5)
        logits = m.linear(routed, f"{layer}.router.proj", count)
        scales = m.tensor(f"{layer}.router.per_expert_scale", count)
        h = norm(x, f"{layer}.pre_feedforward_layernorm_2")
        return nn.experts(m, h, logits, layer, size, s.activation, routing, scales)

    x = m.scale(m.embed("model.embed_tokens", s.vocab_size, s.hidden_size), s.hidden_size**0.5)
    if per_layer.size:
        per_layer.read(x)
    for index, layer in enumerate(s.layer_names):
        h = attention.build(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", index)
        x += norm(h, f"{layer}.post_attention_layernorm")
        h = norm(x, f"{layer}.pre_feedforward_layernorm")
        h = nn.gated_mlp(m, s if index < attention.first_borrower else borrowers, h, f"{layer}.mlp")
        if has_experts:
            h = norm(h, f"{layer}.post_feedforward_layernorm_1")
            h += norm(experts(x, layer), f"{layer}.post_feedforward_layernorm_2")
        x += norm(h, f"{layer}.post_feedforward_layernorm")
        if per_layer.size:
            x += per_layer.branch(x, layer, index)
        x = m.scale(x, m.tensor(f"{layer}.layer_scalar", 1))
        m.end_layer(x)
    logits = m.head(norm(x, "model.norm"), "lm_head", s.tie_word_embeddings)
    return m.finish(m.softcap(logits, cap), s.max_position)
