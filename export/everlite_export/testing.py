"""A tiny random model for the tests of programs that use everlite. It needs no download and no PyTorch."""

import json
import string
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from everlite import Error
from everlite.common import checks, files
from everlite.common.arrays import Array
from everlite.common.errors import file_errors
from everlite.format.bundle import PathLike
from everlite_export import _byte_tokenizer
from everlite_export._export import export

__all__ = ["tiny_checkpoint", "tiny_model"]

_WIDTH = 64
_KV_WIDTH = 32
_INTERMEDIATE_SIZE = 96
_LAYERS = 2
_VOCABULARY = 264
_END = _byte_tokenizer.IDS["<|im_end|>"]
_LETTERS = np.frombuffer(string.ascii_letters.encode(), np.uint8).reshape(-1, 4)  # [place in an answer, choice]
_PLACES = len(_LETTERS) + 1  # the last is the end of the turn
_GAIN = 1.5  # of each matrix: attention is then sharp, and an answer depends on all of its prompt
_PLACE_IN_EMBEDDING = 2
_PLACE_IN_HEAD = 30  # with that, a place's own letters lead by about 30 logits
_CONFIG = {
    "model_type": "llama",
    "vocab_size": _VOCABULARY,
    "hidden_size": _WIDTH,
    "intermediate_size": _INTERMEDIATE_SIZE,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
_SETTINGS: dict[str, Any] = {
    "config.json": _CONFIG,
    "generation_config.json": {"eos_token_id": _END},
    "tokenizer.json": _byte_tokenizer.tokenizer_json(),
    "tokenizer_config.json": {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "<|im_end|>",
        "chat_template": _byte_tokenizer.TEMPLATE,
    },
}
_MATRICES = {
    "self_attn.q_proj": (_WIDTH, _WIDTH),
    "self_attn.k_proj": (_KV_WIDTH, _WIDTH),
    "self_attn.v_proj": (_KV_WIDTH, _WIDTH),
    "self_attn.o_proj": (_WIDTH, _WIDTH),
    "mlp.gate_proj": (_INTERMEDIATE_SIZE, _WIDTH),
    "mlp.up_proj": (_INTERMEDIATE_SIZE, _WIDTH),
    "mlp.down_proj": (_WIDTH, _INTERMEDIATE_SIZE),
}


def tiny_model(output: PathLike, *, seed: int = 0, **options: Any) -> Path:
    """Exports a random chat model of 100,000 weights to `output`, and returns its path. `options` go to `export`.

    A token is a byte. It answers a chat with 13 letters, which depend on the prompt and the seed, and ends its turn.
    """
    with tempfile.TemporaryDirectory() as scratch:
        return export(tiny_checkpoint(Path(scratch, "tiny"), seed=seed), output, **options)


def tiny_checkpoint(folder: PathLike, *, seed: int = 0) -> Path:
    """Writes that model in Hugging Face's layout, into a new or empty folder, and returns the folder."""
    path = checks.path("folder", folder)
    weights = _weights(checks.integer("seed", seed, 0))
    with file_errors(f"write {path}"):
        if path.exists() and any(path.iterdir()):
            raise Error(f"{path} holds something else; choose a new or empty folder")
        contents = {name: json.dumps(content).encode() for name, content in _SETTINGS.items()}
        contents["model.safetensors"] = safetensors.numpy.save(weights, {"format": "pt"})
        for name, content in contents.items():
            with files.replacing(path / name) as new:
                new.write_bytes(content)
    return path


def _weights(seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)

    def matrix(rows: int, columns: int) -> Array:
        return random.standard_normal((rows, columns), np.float32) * np.float32(_GAIN / columns**0.5)

    ones = np.ones(_WIDTH, np.float32)
    weights = {"model.embed_tokens.weight": matrix(_VOCABULARY, _WIDTH), "model.norm.weight": ones}
    for layer in range(_LAYERS):
        for name, shape in _MATRICES.items():
            weights[f"model.layers.{layer}.{name}.weight"] = matrix(*shape)
        for name in ("input", "post_attention"):
            weights[f"model.layers.{layer}.{name}_layernorm.weight"] = ones
    weights["lm_head.weight"] = matrix(_VOCABULARY, _WIDTH)
    _count_places(weights)
    return weights


def _count_places(weights: dict[str, Array]) -> None:
    """A random model may never stop. So a token's first channels name the next place, and no layer writes to them."""
    for name, values in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            values[:_PLACES] = 0
    next_place = np.zeros(_VOCABULARY, int)
    head = weights["lm_head.weight"]
    head[:, :_PLACES] = 0
    for place, letters in enumerate(_LETTERS):
        head[letters, place] = _PLACE_IN_HEAD
        next_place[letters] = place + 1
    head[_END, _PLACES - 1] = _PLACE_IN_HEAD
    weights["model.embed_tokens.weight"][:, :_PLACES] = np.eye(_PLACES)[next_place] * _PLACE_IN_EMBEDDING
