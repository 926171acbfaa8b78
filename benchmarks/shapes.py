"""Checkpoints of published sizes with random weights, for models that are too large to fetch for a speed test."""

import shutil
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

_TOKENIZER_FROM = "HuggingFaceTB/SmolLM2-135M-Instruct"  # llama.cpp's converter takes only tokenizers that it knows
_POOL_SIZE = 10_000_019  # a prime, so that rows differ

SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
}


def write(name: str, folder: Path) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.AutoConfig.for_model(**SHAPES[name])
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
            tensors[key] = torch.ones(empty.shape, dtype=torch.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(_TOKENIZER_FROM, file), folder / file)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)  # last, since it marks the folder as whole


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
