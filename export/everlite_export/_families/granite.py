"""Granite 3 and the dense Granite 4: Llama with constants on the embedding, the scores, the branches and the logits."""

from everlite_export import nn


def build(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    s = nn.sizes(c)
    rotary = nn.rotary(c, s.head_dim, s.max_position)
    attention_bias = c.flag("attention_bias")
    mlp_bias = c.flag("mlp_bias")
    embedding_multiplier = c.number("embedding_multiplier", 1)
    attention_multiplier = c.number("attention_multiplier", 1)
    residual_multiplier = c.number("residual_multiplier", 1)
    logits_scaling = c.number("logits_scaling", 1)
    c.warn_of_unread()

    x = m.scale(m.embed("model.embed_tokens", s.vocab_size, s.hidden_size), embedding_multiplier)
    for layer in s.layer_names:
        h = m.rms_norm(x, f"{layer}.input_layernorm", s.eps)
        q, k, v = nn.qkv(m, s, h, f"{layer}.self_attn", attention_bias)
        q = m.rope(q, rotary, s.head_dim)
        k = m.rope(k, rotary, s.head_dim)
        h = m.attend(q, k, v, s.head_dim, attention_multiplier)
        x += m.scale(m.linear(h, f"{layer}.self_attn.o_proj", s.hidden_size, attention_bias), residual_multiplier)
        h = m.rms_norm(x, f"{layer}.post_attention_layernorm", s.eps)
        x += m.scale(nn.gated_mlp(m, s, h, f"{layer}.mlp", mlp_bias), residual_multiplier)
        m.end_layer(x)
    logits = m.head(m.rms_norm(x, "model.norm", s.eps), "lm_head", s.tie_word_embeddings)
    return m.finish(m.scale(logits, 1 / logits_scaling), s.max_position)
