"""Gemma 3 text: sliding and global layers with their own rotary bases, and norms on both sides of each sublayer."""

import functools

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families.parts import gated_mlp, qkv, sizes, window, windows
from everlite_export._families.rotary import from_options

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


def build(m: Decoder, c: Config) -> Network:
    s = sizes(c, "hidden_activation", **_DEFAULTS)
    period = c.integer("sliding_window_pattern", 6)
    spans = windows(c, window(c), [(i + 1) % period > 0 for i in range(s.layers)])
    kinds = c.section("rope_parameters")
    near, far = kinds.section("sliding_attention"), kinds.section("full_attention")
    near.values = {"rope_theta": c.get("rope_local_base_freq", 1e4)} | near.values
    far.values = {"rope_theta": c.get("rope_theta", 1e6)} | far.values | c.section("rope_scaling").values
    near_angles, far_angles = from_options(near, s.head, s.limit), from_options(far, s.head, s.limit)
    scale, bias = c.number("query_pre_attn_scalar", 256) ** -0.5, c.flag("attention_bias")
    cap = c.optional_number("final_logit_softcapping")
    kinds.require_all_read()
    c.warn_of_unread()

    norm = functools.partial(m.norm, epsilon=s.epsilon, offset=1)
    x = m.scale(m.embed("model.embed_tokens", s.vocabulary, s.width), s.width**0.5)
    for layer, span in zip(s.layer_names, spans, strict=True):
        angles = near_angles if span else far_angles
        q, k, v = qkv(m, s, norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", bias)
        q = m.rope(norm(q, f"{layer}.self_attn.q_norm", size=s.head), angles, s.head)
        k = m.rope(norm(k, f"{layer}.self_attn.k_norm", size=s.head), angles, s.head)
        a = m.linear(m.attend(q, k, v, s.head, scale, span), f"{layer}.self_attn.o_proj", s.width, bias)
        x += norm(a, f"{layer}.post_attention_layernorm")
        h = gated_mlp(m, s, norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp")
        x += norm(h, f"{layer}.post_feedforward_layernorm")
    return m.finish(x, m.capped(m.head(norm(x, "model.norm"), "lm_head", s.tied), cap), s.limit)
