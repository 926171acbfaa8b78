"""Embedding in int8, against ONNX Runtime's int8 at its best setting.

    python benchmarks/embeddings.py DATA/text/time-machine.txt

Both sides go from strings to unit vectors. ONNX Runtime gets texts sorted by length, and its fastest graph and
batch size, with its threads either sharing each batch or running one each.
"""

import functools
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tokenizers
from absl import app, flags, logging
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

import everlite
import everlite_export
from common import THREADS, interleaved, print_machine, print_table, work_folder
from everlite.common.arrays import Array

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = flags.DEFINE_integer("sentences", 1000, "How many to embed.")
BATCH_SIZES = (4, 8, 16, 32)
USUAL_BATCH = 8  # at which the graphs are compared
FINALISTS = 3
TRIES = 2  # of each of ONNX Runtime's settings
SETTLING_SECONDS = 0.2  # for the last contestant's threads to stop spinning

Embed = Callable[[list[str]], Array]


def sentences(book: str) -> list[str]:
    found = re.split(r"(?<=[.!?])\s+", " ".join(everlite.read_text(book).split()))
    if len(found) < SENTENCES.value:
        raise app.UsageError(f"{book} has only {len(found)} sentences")
    return [found[index] for index in np.random.default_rng(0).permutation(len(found))[: SENTENCES.value]]


def onnx_graphs(original: str) -> dict[str, Path]:
    """Quantised as it is, and after ONNX Runtime's own fusions for BERT; with one scale a matrix, and one a channel."""
    folder = work_folder() / "embeddings"
    folder.mkdir(parents=True, exist_ok=True)
    fused = folder / "fused.onnx"
    optimize_model(original, "bert").save_model_to_file(str(fused))
    graphs = {}
    for name, source in {"plain": original, "fused": fused}.items():
        for scales, per_channel in {"tensor": False, "channel": True}.items():
            path = folder / f"{name}-{scales}.onnx"
            options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(source, path, per_channel=per_channel, extra_options=options)
            graphs[f"{name} graph, scales by {scales}"] = path
    return graphs


class Onnx:
    def __init__(self, graph: Path | str, tokenizer: Path, context: int, at_once: int = 1) -> None:
        """The threads are split between `at_once` batches."""
        self._pool = ThreadPoolExecutor(at_once)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS.value // at_once
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(context)

    def embed(self, batch_size: int, texts: list[str]) -> Array:
        encoded = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(ids) for ids in encoded])
        by_length = [encoded[index] for index in order]
        batches = [by_length[start : start + batch_size] for start in range(0, len(texts), batch_size)]
        sums = np.concatenate(list(self._pool.map(self._sums, batches)))
        vectors: Array = (sums / np.linalg.norm(sums, axis=1, keepdims=True))[np.argsort(order)]
        return vectors

    def _sums(self, batch: list[list[int]]) -> Array:
        ids = np.zeros((len(batch), len(batch[-1])), np.int64)
        mask = np.zeros_like(ids)
        for row, own in enumerate(batch):
            ids[row, : len(own)] = own
            mask[row, : len(own)] = 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        hidden = self._session.run(None, inputs)[0]
        sums: Array = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return sums


def seconds(embed: Embed, texts: list[str]) -> float:
    time.sleep(SETTLING_SECONDS)
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def fastest(settings: Mapping[str, Embed], texts: list[str]) -> dict[str, Embed]:
    rounds = [{name: seconds(embed, texts) for name, embed in settings.items()} for _ in range(TRIES)]
    ranked = sorted(settings, key=lambda name: min(times[name] for times in rounds))
    return {name: settings[name] for name in ranked[:FINALISTS]}


def main(arguments: list[str]) -> None:
    if len(arguments) != 2:
        raise app.UsageError("give a text file of prose")
    logging.set_verbosity(logging.ERROR)  # the quantiser logs a line for each tensor
    texts = sentences(arguments[1])
    bundle = everlite_export.export(MODEL, work_folder() / "embeddings-int8")
    model: object = everlite.load(bundle, threads=THREADS.value)
    assert isinstance(model, everlite.EmbeddingModel)
    original = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    open_onnx = functools.partial(Onnx, tokenizer=bundle / "tokenizer.json", context=model.context)

    peers = {
        f"ONNX Runtime: {name}, {at_once} at once": open_onnx(graph, at_once=at_once)
        for name, graph in onnx_graphs(original).items()
        for at_once in {1, THREADS.value}
    }
    graphs = fastest({name: functools.partial(peer.embed, USUAL_BATCH) for name, peer in peers.items()}, texts)
    settings = {
        f"{name}, batches of {size}": functools.partial(peers[name].embed, size)
        for name in graphs
        for size in BATCH_SIZES
    }
    contestants: dict[str, Embed] = {"everlite": model.embed, **fastest(settings, texts)}

    exact = open_onnx(original).embed(USUAL_BATCH, texts)
    cosines = {name: (embed(texts) * exact).sum(axis=1).min() for name, embed in contestants.items()}
    times = interleaved({name: functools.partial(seconds, embed, texts) for name, embed in contestants.items()})
    rows = [
        [name, f"{len(texts) / taken:.0f}", f"{taken / times['everlite']:.2f}x", f"{cosines[name]:.4f}"]
        for name, taken in times.items()
    ]
    print_table(["int8", "Sentences a second", "everlite's speed against it", "Least cosine with float32"], rows)
    lengths = model.count_tokens(texts)
    print(f"\n{len(texts)} sentences of {min(lengths)} to {max(lengths)} tokens, {np.mean(lengths):.0f} on average.")
    print_machine(f"{MODEL}, onnxruntime {version('onnxruntime')}")


if __name__ == "__main__":
    app.run(main)
