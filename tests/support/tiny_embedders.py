"""Tiny random embedding checkpoints, with sentence-transformers' files in its old layout, written without PyTorch."""

import functools
import json

import numpy as np
from safetensors.numpy import save_file

import everlite_export
from support import tiny

LIMIT = 48  # tokens
PAD = "<|im_start|>"
TEXTS = ["", "a", "Two Words", " spaces  ", "naïve 東京 🙂", f"a {PAD} inside", "ten bytes " * 4, "Far too long. " * 9]
PROMPTS = {"query": "query: ", "document": "d: "}
BERT = {
    "model_type": "bert",
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "type_vocab_size": 2,
}
ROBERTA = {"pad_token_id": tiny.IM_START, "max_position_embeddings": 322, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
IDENTITY = "torch.nn.modules.linear.Identity"
TANH = "torch.nn.modules.activation.Tanh"

# The config, the pooling's, the modules after it, and the model's and the transformer's own settings.
LAYOUTS = {
    "bert": {"config": BERT, "modes": ["mean_tokens"], "after": ["Normalize"]},
    "xlm-roberta": {
        "config": BERT | ROBERTA | {"model_type": "xlm-roberta"},
        "modes": ["cls_token"],
        "after": [{"out_features": 40, "bias": True, "activation_function": TANH}, "Normalize"],
        "model": {"prompts": PROMPTS},
    },
    "roberta": {
        "config": BERT | ROBERTA | {"model_type": "roberta", "hidden_act": "gelu_new", "intermediate_size": 72},
        "modes": ["max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "cls_token"],
        "include_prompt": False,
        "after": ["Normalize", {"out_features": 24, "bias": False, "activation_function": TANH, "use_residual": True}],
        "model": {"prompts": PROMPTS, "default_prompt_name": "document", "truncate_dim": 20},
        "transformer": {"do_lower_case": True},
        "tokenizer": {"truncation_side": "left"},
    },
    "qwen3": {
        "config": tiny.CONFIG | {"model_type": "qwen3", "head_dim": 24, "tie_word_embeddings": False},
        "modes": ["lasttoken"],
        "after": ["Normalize"],
        "model": {"prompts": PROMPTS | {"document": ""}},
        "tokenizer": {"padding_side": "left"},
    },
    "gemma3": {
        "config": tiny.CONFIG | tiny.GEMMA | {"sliding_window_pattern": 3, "use_bidirectional_attention": True},
        "modes": ["mean_tokens"],
        "after": [
            {"out_features": 96, "bias": False, "activation_function": IDENTITY},
            {"out_features": 64, "bias": False, "activation_function": IDENTITY},
            "Normalize",
        ],
        "model": {"prompts": PROMPTS},
    },
}


def bert_weights(config, random):
    width, inner = config["hidden_size"], config["intermediate_size"]
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    weights = {f"embeddings.{name}_embeddings.weight": random((config[key], width)) for name, key in tables.items()}
    linears = {"pooler.dense": (width, width)}
    norms = ["embeddings.LayerNorm"]
    for layer in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        parts = ["self.query", "self.key", "self.value", "output.dense"]
        linears |= {f"{layer}.attention.{part}": (width, width) for part in parts}
        linears |= {f"{layer}.intermediate.dense": (inner, width), f"{layer}.output.dense": (width, inner)}
        norms += f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"
    for name, shape in linears.items():
        weights |= {f"{name}.weight": random(shape) * 1.2 * shape[1] ** -0.5, f"{name}.bias": random(shape[0]) * 0.2}
    for name in norms:
        weights |= {f"{name}.weight": 1 + random(width) * 0.25, f"{name}.bias": random(width) * 0.2}
    return weights


def _write_tokenizer(folder, settings):
    tokenizer = tiny.tokenizer_json()
    frame = tokenizer["post_processor"]
    frame["single"].append({"SpecialToken": {"id": "<|im_end|>", "type_id": 0}})
    frame["special_tokens"]["<|im_end|>"] = {"id": "<|im_end|>", "ids": [tiny.IM_END], "tokens": ["<|im_end|>"]}
    tiny.write_json(folder / "tokenizer.json", tokenizer)
    named = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": PAD}
    tiny.write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | named | settings)


def _write_dense(folder, settings, width, random):
    folder.mkdir()
    tiny.write_json(folder / "config.json", settings | {"in_features": width})
    shape = settings["out_features"], width
    names = ["linear.weight", *["residual.weight"] * settings.get("use_residual", False)]
    weights = {name: random(shape) * width**-0.5 for name in names}
    if settings["bias"]:
        weights["linear.bias"] = random(shape[0]) * 0.2
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def write_checkpoint(folder, name="bert", **options):
    """`options` go into config.json."""
    layout = LAYOUTS[name]
    config = layout["config"] | options
    random = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    folder.mkdir(parents=True)
    if "bert" in name:
        weights = bert_weights(config, random)
    else:  # as the bare model saves them
        weights = {key[6:]: values for key, values in tiny.random_weights(config).items() if key.startswith("model.")}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tiny.write_json(folder / "config.json", config)
    _write_tokenizer(folder, layout.get("tokenizer", {}))
    tiny.write_json(folder / "sentence_bert_config.json", {"max_seq_length": LIMIT} | layout.get("transformer", {}))
    tiny.write_json(folder / "config_sentence_transformers.json", layout.get("model", {}))

    pooling = {"word_embedding_dimension": config["hidden_size"], "include_prompt": layout.get("include_prompt", True)}
    (folder / "1_Pooling").mkdir()
    tiny.write_json(folder / "1_Pooling/config.json", pooling | {f"pooling_mode_{m}": True for m in layout["modes"]})
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    width = len(layout["modes"]) * config["hidden_size"]
    for index, module in enumerate(layout["after"], 2):
        kind = "Normalize" if module == "Normalize" else "Dense"
        modules.append((f"{index}_{kind}", kind))
        if kind == "Dense":
            _write_dense(folder / f"{index}_Dense", module, width, random)
            width = module["out_features"]
    listed = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(modules)
    ]
    tiny.write_json(folder / "modules.json", listed)
    return folder


def exporter(root):
    """A function that exports a layout, once for each set of arguments."""
    checkpoint = functools.cache(lambda name: write_checkpoint(root / name, name))

    @functools.cache
    def bundle(name="bert", weights="float32"):
        return everlite_export.export(checkpoint(name), root / f"{name}-{weights}", weights)

    return bundle


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    tiny.write_json(path, value)


def cosines(a, b):
    return (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
