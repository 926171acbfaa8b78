"""Ministral 3: Mistral with YaRN, and queries that grow with each span of the original context."""

from everlite_export import nn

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


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c, rope_parameters=_DEFAULT_ROTARY, **_DEFAULTS)
    options = nn.rotary_options(c)
    options.ignore("max_position_embeddings")
    beta = options.optional_number("llama_4_scaling_beta")
    period = options.integer("original_max_position_embeddings", s.max_position)
    rotary = nn.rotary_from_options(options, s.head_dim, s.max_position)
    window = nn.window(c)
    if beta and window and period < s.max_position:
        raise c.refuse("sliding_window", "null, together with llama_4_scaling_beta")
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocab_size, s.hidden_size)
    for layer in s.layer_names:
        h = m.rms_norm(x, f"{layer}.input_layernorm", s.eps)
        q, k, v = nn.qkv(m, s, h, f"{layer}.self_attn")
        q = m.rope(q, rotary, s.head_dim)
        k = m.rope(k, rotary, s.head_dim)
        if beta and period < s.max_position:
            q = m.scale_by_position(q, beta, period)
        h = m.attend(q, k, v, s.head_dim, window=window)
        x += m.linear(h, f"{layer}.self_attn.o_proj", s.hidden_size)
        h = m.rms_norm(x, f"{layer}.post_attention_layernorm", s.eps)
        x += nn.gated_mlp(m, s, h, f"{layer}.mlp")
        m.end_layer(x)
    return nn.finish(m, s, x)
