"""Ministral 3: Mistral with YaRN, and queries that grow with each span of the original context."""

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families.parts import finish, gated_mlp, qkv, sizes, window
from everlite_export._families.rotary import from_options, rotary_options

_DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5}
_DEFAULT_ROTARY = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


def build(m: Decoder, c: Config) -> Network:
    s = sizes(c, rope_parameters=_DEFAULT_ROTARY, **_DEFAULTS)
    options = rotary_options(c)
    options.ignore("max_position_embeddings")
    beta = options.optional_number("llama_4_scaling_beta")
    period = options.integer("original_max_position_embeddings", s.limit)
    angles = from_options(options, s.head, s.limit)
    span = window(c)
    if beta and span and period < s.limit:
        raise c.refuse("sliding_window", "null, together with llama_4_scaling_beta")
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocabulary, s.width)
    for layer in s.layer_names:
        q, k, v = qkv(m, s, m.norm(x, f"{layer}.input_layernorm", s.epsilon), f"{layer}.self_attn")
        q = m.rope(q, angles, s.head)
        if beta and period < s.limit:
            q = m.scale_by_position(q, beta, period)
        a = m.attend(q, m.rope(k, angles, s.head), v, s.head, window=span)
        x += m.linear(a, f"{layer}.self_attn.o_proj", s.width)
        x += gated_mlp(m, s, m.norm(x, f"{layer}.post_attention_layernorm", s.epsilon), f"{layer}.mlp")
    return finish(m, s, x)
