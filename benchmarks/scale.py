"""Exports and runs the shapes of Qwen3-0.6B and Qwen3-4B, with random weights. Needs 17 GB of disk while it runs."""

import json
import math
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from absl import app
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

import everlite
from common import COMMAND, MODEL, THREADS, print_table, run, work_folder

SHAPES = {
    "Qwen3-0.6B": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "Qwen3-4B": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
}
VOCABULARY = 151936
KV_HEADS = 8
HEAD_SIZE = 128


def shards(sizes: dict[str, int]) -> list[dict[str, tuple[int, ...]]]:
    width = sizes["hidden_size"]
    intermediate = sizes["intermediate_size"]
    queries = sizes["num_attention_heads"] * HEAD_SIZE
    attention = {
        "q": (queries, width),
        "k": (KV_HEADS * HEAD_SIZE, width),
        "v": (KV_HEADS * HEAD_SIZE, width),
        "o": (width, queries),
    }
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    layer |= {
        "mlp.gate_proj": (intermediate, width),
        "mlp.up_proj": (intermediate, width),
        "mlp.down_proj": (width, intermediate),
    }
    layer |= {"self_attn.q_norm": (HEAD_SIZE,), "self_attn.k_norm": (HEAD_SIZE,)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layers = [{f"model.layers.{i}.{n}.weight": s for n, s in layer.items()} for i in range(sizes["num_hidden_layers"])]
    return [{"model.embed_tokens.weight": (VOCABULARY, width), "model.norm.weight": (width,)}, *layers]


def write_checkpoint(folder: Path, sizes: dict[str, int], tokenizer: str) -> None:
    pool = np.random.default_rng(0).normal(0, 0.02, 10_000_019).astype(ml_dtypes.bfloat16)  # a prime, so rows differ
    places: dict[str, str] = {}
    for index, shapes in enumerate(shards(sizes)):
        tensors = {
            name: np.resize(np.roll(pool, index), shape) if len(shape) > 1 else np.ones(shape, pool.dtype)
            for name, shape in shapes.items()
        }
        save_file(tensors, folder / f"{index}.safetensors")
        places |= dict.fromkeys(shapes, f"{index}.safetensors")
    config = {"model_type": "qwen3", "vocab_size": VOCABULARY, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_SIZE}
    (folder / "config.json").write_text(json.dumps(config | sizes | {"tie_word_embeddings": True, "rope_theta": 1e6}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    shutil.copy(tokenizer, folder / "tokenizer.json")


def main(_: list[str]) -> None:
    rows = []
    tokenizer = hf_hub_download(MODEL.value, "tokenizer.json")
    work_folder().mkdir(parents=True, exist_ok=True)
    for name, sizes in SHAPES.items():
        with tempfile.TemporaryDirectory(dir=work_folder()) as scratch:
            os.environ["EVERLITE_HOME"] = f"{scratch}/home"
            # In a process of its own, because a child's peak memory starts from that of this one.
            writer = multiprocessing.Process(target=write_checkpoint, args=(Path(scratch), sizes, tokenizer))
            writer.start()
            writer.join()
            bundle = f"{scratch}/bundle"
            cost = run(*COMMAND, "export", scratch, "-o", bundle)
            options = ["-p", "32", "-n", "8", "-r", "1", "-t", str(THREADS.value), "--json"]
            (speed,) = json.loads(run(*COMMAND, "bench", bundle, *options).output)
            billions = sum(math.prod(shape) for shard in shards(sizes) for shape in shard.values()) / 1e9
            size = everlite.describe_bundle(bundle).size / 1e6
            figures = size, cost.seconds, cost.seconds / billions, cost.megabytes
            rows.append([name, *(f"{figure:,.0f}" for figure in figures), f"{speed['decode_rate']:.1f}"])
            print(*rows[-1], file=sys.stderr)
    print_table(["Shape", "Bundle, MB", "Export, s", "For each billion weights", "Peak MB", "Decode, tokens/s"], rows)


if __name__ == "__main__":
    app.run(main)
