"""The tiny files that litert-torch wrote, in fixtures/litert-torch. make_litert_torch_files.py makes them."""

import lzma
import shutil
from types import SimpleNamespace

import numpy as np
import tokenizers

from support.paths import FIXTURES

NAMES = ["gemma3", "gemma3n", "gemma4", "gemma4_experts", "lfm2", "qwen3_5", "qwen3_5_grouped", "qwen3_moe"]
PAD = 45


def unpacked(name, folder):
    """Makes `folder` the checkpoint, with the `.litertlm` in it. `logits` are transformers', for `tokens`."""
    source = FIXTURES / "litert-torch" / name
    for file in ("model.litertlm", "model.safetensors"):
        (folder / file).write_bytes(lzma.decompress((source / f"{file}.xz").read_bytes()))
    shutil.copy(source / "config.json", folder)
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    with np.load(source / "transformers.npz") as recorded:
        tokens = recorded["tokens"].tolist()
        return SimpleNamespace(
            checkpoint=folder, file=folder / "model.litertlm", tokens=tokens, logits=recorded["logits"]
        )
