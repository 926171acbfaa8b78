"""Adds GPT-2 to the exporter from outside, exports a checkpoint of it, and has it continue a prompt.

python examples/custom_family.py openai-community/gpt2 OUTPUT
"""

import sys

import everlite
import everlite_export
from everlite_export import nn

# These are for other heads than the language model's, or change nothing in float32.
IGNORED_OPTIONS = [
    "n_ctx",
    "n_special",
    "predict_special_tokens",
    "reorder_and_upcast_attn",
    "summary_activation",
    "summary_proj_to_labels",
    "summary_type",
    "summary_use_proj",
]


def build_gpt2(m: nn.Builder, c: nn.Config) -> nn.TextNetwork:
    vocab_size = c.integer("vocab_size", 50257)
    max_position = c.integer("n_positions", 1024)
    hidden_size = c.integer("n_embd", 768)
    intermediate_size = c.integer("n_inner", 4 * hidden_size)
    num_layers = c.integer("n_layer", 12)
    num_heads = c.integer("n_head", 12)
    if hidden_size % num_heads:
        raise c.refuse("n_head", "a divisor of n_embd")
    eps = c.number("layer_norm_epsilon", 1e-5)
    tied = c.flag("tie_word_embeddings", True)
    c.choice("activation_function", ["gelu_new", "gelu_pytorch_tanh"], "gelu_new")
    c.choice("scale_attn_weights", [True], True)
    c.choice("scale_attn_by_inverse_layer_idx", [False], False)
    c.ignore(*IGNORED_OPTIONS)
    c.warn_of_unread()

    prefix = "transformer." if m.has("transformer.wte.weight") else ""
    m.leave_out("*.attn.bias")  # older checkpoints store the causal mask
    m.leave_out("*.attn.masked_bias")

    x = m.embed(f"{prefix}wte", vocab_size, hidden_size)
    x += m.embed_positions(f"{prefix}wpe", max_position, hidden_size)
    for index in range(num_layers):
        layer = f"{prefix}h.{index}"
        h = m.layer_norm(x, f"{layer}.ln_1", eps)
        q, k, v = m.fused_linear(h, f"{layer}.attn.c_attn", [hidden_size] * 3, bias=True, transposed=True)
        h = m.attend(q, k, v, hidden_size // num_heads)
        x += m.linear(h, f"{layer}.attn.c_proj", hidden_size, bias=True, transposed=True)
        h = m.layer_norm(x, f"{layer}.ln_2", eps)
        h = m.linear(h, f"{layer}.mlp.c_fc", intermediate_size, bias=True, transposed=True)
        h = m.activate(h, "gelu_tanh")
        x += m.linear(h, f"{layer}.mlp.c_proj", hidden_size, bias=True, transposed=True)
        m.end_layer(x)
    logits = m.head(m.layer_norm(x, f"{prefix}ln_f", eps), "lm_head", tied)
    return m.finish(logits, max_position)


def main(checkpoint: str, output: str) -> None:
    everlite_export.register_family("gpt2", build_gpt2)
    bundle = everlite_export.export(checkpoint, output)
    prompt = "The lighthouse keeper"
    with everlite.load(bundle) as model:
        print(prompt + model.generate(prompt, 30, temperature=0).text)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
