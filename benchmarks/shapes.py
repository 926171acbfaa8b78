"""Checkpoints of published sizes with random weights, for models that are too large to fetch for a speed test."""

import shutil
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

_TOKENIZER_FROM = "HuggingFaceTB/SmolLM2-135M-Instruct"  # llama.cpp's converter takes only tokenizers that it knows
_POOL_SIZE = 10_000_019  # a prime, so that rows differ
_SLOW_DECAY = -4.0  # as A_log; a state that has decayed to nothing would not need reading

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
# Only what differs from the defaults of transformers' classes.
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": {
        **_QWEN3,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
    },
    "Qwen3-4B": {**_QWEN3, "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36},
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
    },
    "LFM2-1.2B": {
        "model_type": "lfm2",
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "Gemma-4-E2B": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    },
}


def write(name: str, folder: Path) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.AutoConfig.for_model(**SHAPES[name], tie_word_embeddings=True)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    pool = (0.02 * torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(0))).bfloat16()
    tensors = {}
    for index, (key, empty) in enumerate([*model.named_parameters(), *model.named_buffers()]):
        if key not in model.state_dict():
            continue
        if empty.ndim > 1:
            repeats = empty.numel() // _POOL_SIZE + 1
            tensors[key] = pool.roll(index).repeat(repeats)[: empty.numel()].reshape(empty.shape)
        else:
            tensors[key] = torch.full(empty.shape, _SLOW_DECAY if key.endswith("A_log") else 1, dtype=torch.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(_TOKENIZER_FROM, file), folder / file)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)  # last, since it marks the folder as whole


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
