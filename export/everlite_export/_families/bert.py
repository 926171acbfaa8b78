"""BERT, and RoBERTa and XLM-RoBERTa, which count positions from their padding token. A norm follows each sublayer."""

from everlite_export import nn

_ACTIVATIONS: dict[str, nn.ActivationKind] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}
_UNUSED = ["pooler.*", "cls.*", "lm_head.*", "embeddings.position_ids", "embeddings.token_type_ids"]


def build(m: nn.Builder, c: nn.Config, padding_token: int | None = None) -> nn.EncoderNetwork:
    vocab_size = c.integer("vocab_size", high=1 << 22)
    hidden_size = c.integer("hidden_size", 768, high=1 << 16)
    intermediate_size = c.integer("intermediate_size", 3072)
    num_layers = c.integer("num_hidden_layers", 12, high=1024)
    head_dim, rest = divmod(hidden_size, c.integer("num_attention_heads", 12, high=1024))
    if rest:
        raise c.refuse("num_attention_heads", "a divisor of hidden_size")
    max_position = c.integer("max_position_embeddings", 512)
    token_types = c.integer("type_vocab_size", 2)
    eps = c.number("layer_norm_eps", 1e-12)
    activation = _ACTIVATIONS[c.choice("hidden_act", _ACTIVATIONS, "gelu")]
    c.choice("position_embedding_type", ["absolute"], "absolute")
    c.choice("is_decoder", [False], False)
    c.ignore("tie_word_embeddings", "directionality", *(key for key in c.values if key.startswith("pooler_")))
    c.warn_of_unread()

    x = m.embed("embeddings.word_embeddings", vocab_size, hidden_size)
    x += m.exact(m.embed_positions("embeddings.position_embeddings", max_position, hidden_size))
    x = m.shift(x, m.tensor("embeddings.token_type_embeddings.weight", token_types, hidden_size)[0])
    x = m.layer_norm(x, "embeddings.LayerNorm", eps)
    for index in range(num_layers):
        layer = f"encoder.layer.{index}"
        q, k, v = (
            m.linear(x, f"{layer}.attention.self.{part}", hidden_size, True) for part in ("query", "key", "value")
        )
        h = m.linear(m.attend_all(q, k, v, head_dim), f"{layer}.attention.output.dense", hidden_size, True)
        x = m.layer_norm(x + h, f"{layer}.attention.output.LayerNorm", eps)
        h = m.activate(m.linear(x, f"{layer}.intermediate.dense", intermediate_size, True), activation)
        h = m.linear(h, f"{layer}.output.dense", hidden_size, True)
        x = m.layer_norm(x + h, f"{layer}.output.LayerNorm", eps)
        m.end_layer(x)
    for pattern in _UNUSED:
        m.leave_out(pattern)
    return m.finish_encoder(x, max_position, padding_token)


def build_roberta(m: nn.Builder, c: nn.Config) -> nn.EncoderNetwork:
    return build(m, c, c.integer("pad_token_id", 1, low=0))
