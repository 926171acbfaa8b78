"""A tiny random GPT-2, and the example that teaches the exporter that family."""

import runpy

import numpy as np
from safetensors.numpy import save_file

from support import tiny
from support.paths import ROOT

EXAMPLE = ROOT / "examples/custom_family.py"
LIMIT = 96
WIDTH = 64
HEADS = 4
LAYERS = 2
CONFIG = {
    "model_type": "gpt2",
    "vocab_size": tiny.VOCABULARY,
    "n_positions": LIMIT,
    "n_embd": WIDTH,
    "n_head": HEADS,
    "n_layer": LAYERS,
    "bos_token_id": tiny.BOS,
    "eos_token_id": tiny.IM_END,
}


def example_family():
    return runpy.run_path(str(EXAMPLE))["build_gpt2"]


def random_weights():
    random = np.random.default_rng(0)
    weights = {
        "wte.weight": random.normal(0, 0.2, (tiny.VOCABULARY, WIDTH)),
        "wpe.weight": random.normal(0, 0.2, (LIMIT, WIDTH)),
    }
    matrices = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}  # in widths
    norms = ["ln_f"]
    for index in range(LAYERS):
        norms += [f"h.{index}.ln_1", f"h.{index}.ln_2"]
        for name, (inputs, outputs) in matrices.items():
            shape = inputs * WIDTH, outputs * WIDTH
            weights[f"h.{index}.{name}.weight"] = random.normal(0, 1.5 * shape[0] ** -0.5, shape)
            weights[f"h.{index}.{name}.bias"] = random.normal(0, 0.3, shape[1])
    for name in norms:
        weights[f"{name}.weight"] = random.normal(1, 0.25, WIDTH)
        weights[f"{name}.bias"] = random.normal(0, 0.3, WIDTH)
    return {name: values.astype(np.float32) for name, values in weights.items()}


def write_checkpoint(folder, prefix="", **options):
    """`prefix` begins each tensor's name. `options` go into config.json."""
    tiny.write_checkpoint(folder)  # for its tokenizer
    weights = random_weights()
    for index in range(LAYERS):
        weights[f"h.{index}.attn.bias"] = np.tri(LIMIT, dtype=np.float32)[None, None]
    named = {prefix + name: values for name, values in weights.items()}
    save_file(named, folder / "model.safetensors", {"format": "pt"})
    tiny.write_json(folder / "config.json", CONFIG | options)
    return folder


def reference_logits(ids):
    """The whole sequence at once, in float64."""
    weights = {name: values.astype(np.float64) for name, values in random_weights().items()}

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][ids] + weights["wpe.weight"][: len(ids)]
    for index in range(LAYERS):
        qkv = linear(norm(x, f"h.{index}.ln_1"), f"h.{index}.attn.c_attn")
        q, k, v = qkv.reshape(len(ids), 3, HEADS, -1).transpose(1, 2, 0, 3)
        shares = np.tril(np.exp(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5))
        attended = shares @ v / shares.sum(-1, keepdims=True)
        x = x + linear(attended.swapaxes(0, 1).reshape(x.shape), f"h.{index}.attn.c_proj")
        h = linear(norm(x, f"h.{index}.ln_2"), f"h.{index}.mlp.c_fc")
        h = h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))) / 2
        x = x + linear(h, f"h.{index}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T
