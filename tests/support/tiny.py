"""Tiny random checkpoints in Hugging Face's layout, written without PyTorch."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from everlite_export import _byte_tokenizer
from support import tiny_hybrids

SPECIALS = _byte_tokenizer.SPECIALS
TAGS = _byte_tokenizer.TAGS
BOS, IM_START, IM_END, TOOL_CALL, END_THINK = range(256, 261)
VOCABULARY = 264  # wider than the tokenizer, as real models often are
TEMPLATE = _byte_tokenizer.TEMPLATE
tokenizer_json = _byte_tokenizer.tokenizer_json
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": BOS,
    "eos_token_id": IM_END,
    "pad_token_id": None,
}


SHORT = {"max_position_embeddings": 512, "original_max_position_embeddings": 64}
LONGROPE = {"short_factor": [1, 1.1, 1.2, 1.3, 1.5, 2], "long_factor": [1, 1.5, 2, 4, 6, 8]}
GEMMA = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "head_dim": 24,
    "query_pre_attn_scalar": 12,
    "sliding_window": 10,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 10}
# Each family with settings that are not its defaults, in the old and the new spelling of config.json.
FAMILIES = {
    "llama3": {
        "rope_theta": 5e3,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}},
    "yarn": {
        "max_position_embeddings": 512,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e3,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "yarn-tuned": {
        "rope_scaling": {
            "type": "yarn",
            "factor": 64.0,
            "original_max_position_embeddings": 128,
            "beta_fast": 8.0,
            "beta_slow": 0.5,
            "mscale": 1.0,
            "mscale_all_dim": 0.5,
            "truncate": False,
        }
    },
    "mistral": {"model_type": "mistral", "head_dim": 24, "sliding_window": 10, "tie_word_embeddings": False},
    "mistral-global": {"model_type": "mistral", "sliding_window": None},
    "mistral-alternating": {
        "model_type": "mistral",
        "head_dim": 16,
        "sliding_window": 10,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "granite": {
        "model_type": "granite",
        "embedding_multiplier": 3,
        "attention_multiplier": 0.15,
        "residual_multiplier": 0.6,
        "logits_scaling": 2,
        "mlp_bias": True,
    },
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 16,
        "max_position_embeddings": 512,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e3,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6, "max_window_layers": 1, **SLIDING},
    "qwen2-unused-window": {"model_type": "qwen2", "sliding_window": 10, "max_window_layers": 0, "use_mrope": False},
    "qwen3": {
        "model_type": "qwen3",
        "head_dim": 24,
        "attention_bias": True,
        "tie_word_embeddings": False,
        "layer_types": ["sliding_attention", "full_attention"],
        **SLIDING,
    },
    "gemma3": GEMMA
    | {
        "sliding_window_pattern": 3,
        "rope_theta": 2e4,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "final_logit_softcapping": 3.0,
    },
    "gemma3-new": GEMMA
    | {
        "attention_bias": True,
        "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 5e4},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "phi3": {"model_type": "phi3", "sliding_window": 10, "tie_word_embeddings": False},
    "phi4-mini": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", **LONGROPE},
        **SHORT,
    },
    "smollm3": {
        "model_type": "smollm3",
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "mlp_bias": True,
        **SLIDING,
    },
    "smollm3-listed": {"model_type": "smollm3", "head_dim": 24, "no_rope_layers": [0, 1], "attention_bias": True},
}
ALL_FAMILIES = FAMILIES | tiny_hybrids.FAMILIES


def shapes(config):
    width, inner, kind = config["hidden_size"], config["intermediate_size"], config["model_type"]
    head = config.get("head_dim") or width // config["num_attention_heads"]
    q, k = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    attention = {"qkv_proj": q + 2 * k} if kind == "phi3" else {"q_proj": q, "k_proj": k, "v_proj": k}
    mlp = {"gate_up_proj": 2 * inner} if kind == "phi3" else {"gate_proj": inner, "up_proj": inner}
    matrices = {f"self_attn.{name}": (rows, width) for name, rows in attention.items()}
    matrices |= {f"mlp.{name}": (rows, width) for name, rows in mlp.items()}
    matrices |= {"self_attn.o_proj": (width, q), "mlp.down_proj": (width, inner)}
    layer = {f"{name}.weight": shape for name, shape in matrices.items()}
    for name, shape in matrices.items():
        qwen2_bias = kind == "qwen2" and name.removeprefix("self_attn.") in attention
        if qwen2_bias or config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
            layer[f"{name}.bias"] = shape[:1]
    norms = ["input", "post_attention", *(["pre_feedforward", "post_feedforward"] if kind == "gemma3_text" else [])]
    layer |= {f"{name}_layernorm.weight": (width,) for name in norms}
    if kind in ("qwen3", "gemma3_text"):
        layer |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    result = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    result |= {f"model.layers.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in layer.items()}
    return result | ({} if config["tie_word_embeddings"] else {"lm_head.weight": (config["vocab_size"], width)})


def random_weights(config, seed=0):
    """Scaled so that attention is sharp and the output varied: a wrong position or mask then shows."""
    if config["model_type"] in tiny_hybrids.TYPES:
        return tiny_hybrids.random_weights(config, seed)
    random, weights = np.random.default_rng(seed), {}
    for name, shape in shapes(config).items():
        values = random.standard_normal(shape, np.float32)
        if "norm" in name:
            weights[name] = values * 0.25 + (config["model_type"] != "gemma3_text")
        else:
            weights[name] = values * (0.3 if len(shape) == 1 else 1.5 * shape[1] ** -0.5)
    return weights


def write_json(path, value):
    path.write_text(json.dumps(value))


def write_checkpoint(folder, seed=0, dtype="float32", shards=1, edit=None, template=TEMPLATE, **options):
    """`edit` may change the dictionary of weights before it is saved. `options` go into config.json."""
    folder.mkdir(parents=True)
    config = CONFIG | options
    dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    weights = {name: values.astype(dtype) for name, values in random_weights(config, seed).items()}
    if edit:
        edit(weights)
    names = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {name: names[i % shards] for i, name in enumerate(weights)}
    for file in names:
        save_file({n: weights[n] for n in weights if places[n] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer.json", tokenizer_json())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "<|im_end|>"}
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})
    return folder


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def user(text):
    return [{"role": "user", "content": text}]
