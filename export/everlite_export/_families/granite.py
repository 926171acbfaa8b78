"""Granite 3 and the dense Granite 4: Llama with constants on the embedding, the scores, the branches and the logits."""

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families.parts import gated_mlp, qkv, sizes
from everlite_export._families.rotary import rotary


def build(m: Decoder, c: Config) -> Network:
    s = sizes(c)
    angles = rotary(c, s.head, s.limit)
    attention_bias = c.flag("attention_bias")
    mlp_bias = c.flag("mlp_bias")
    embedding_multiplier = c.number("embedding_multiplier", 1)
    attention_multiplier = c.number("attention_multiplier", 1)
    residual_multiplier = c.number("residual_multiplier", 1)
    logits_scaling = c.number("logits_scaling", 1)
    c.warn_of_unread()

    x = m.scale(m.embed("model.embed_tokens", s.vocabulary, s.width), embedding_multiplier)
    for layer in s.layer_names:
        q, k, v = qkv(m, s, m.norm(x, f"{layer}.input_layernorm", s.epsilon), f"{layer}.self_attn", attention_bias)
        a = m.attend(m.rope(q, angles, s.head), m.rope(k, angles, s.head), v, s.head, attention_multiplier)
        x += m.scale(m.linear(a, f"{layer}.self_attn.o_proj", s.width, attention_bias), residual_multiplier)
        h = gated_mlp(m, s, m.norm(x, f"{layer}.post_attention_layernorm", s.epsilon), f"{layer}.mlp", mlp_bias)
        x += m.scale(h, residual_multiplier)
    logits = m.head(m.norm(x, "model.norm", s.epsilon), "lm_head", s.tied)
    return m.finish(x, m.scale(logits, 1 / logits_scaling), s.limit)
