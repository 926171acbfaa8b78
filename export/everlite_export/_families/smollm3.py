"""SmolLM3: some layers have no rotary positions."""

from everlite_export._checkpoint.config import Config
from everlite_export._decoder.builder import Decoder
from everlite_export._decoder.nodes import Network
from everlite_export._families.parts import finish, gated_mlp, qkv, sizes, window, windows
from everlite_export._families.rotary import rotary


def build(m: Decoder, c: Config) -> Network:
    s = sizes(c, num_key_value_heads=4, max_position_embeddings=32768, tie_word_embeddings=True)
    angles, interval = rotary(c, s.head, s.limit, theta=2e6), c.integer("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for each layer that does rotate.
    rotates = c.each("no_rope_layers", s.layers, [int((i + 1) % interval > 0) for i in range(s.layers)], (0, 1))
    sliding = c.flag("use_sliding_window") and window(c) is not None
    spans = windows(c, window(c), [sliding and not rotated for rotated in rotates])
    attention_bias, mlp_bias = c.flag("attention_bias"), c.flag("mlp_bias")
    c.warn_of_unread()

    x = m.embed("model.embed_tokens", s.vocabulary, s.width)
    for layer, rotated, span in zip(s.layer_names, rotates, spans, strict=True):
        q, k, v = qkv(m, s, m.norm(x, f"{layer}.input_layernorm", s.epsilon), f"{layer}.self_attn", attention_bias)
        if rotated:
            q, k = m.rope(q, angles, s.head), m.rope(k, angles, s.head)
        x += m.linear(m.attend(q, k, v, s.head, window=span), f"{layer}.self_attn.o_proj", s.width, attention_bias)
        x += gated_mlp(m, s, m.norm(x, f"{layer}.post_attention_layernorm", s.epsilon), f"{layer}.mlp", mlp_bias)
    return finish(m, s, x)
