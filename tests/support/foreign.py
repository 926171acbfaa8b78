"""Tiny models in the shapes that other exporters write: our static graphs, edited, and packed by Google's builder."""

import dataclasses
import io
import zipfile

import litert_lm_builder as builder
import numpy as np
import sentencepiece
from litert_lm_builder.runtime.proto import llm_metadata_pb2

from everlite_export import _pipeline
from everlite_export._checkpoint.source import Source
from everlite_export._ops import ordered
from everlite_export._options import Options
from everlite_export._targets.decoder import cache_layout
from everlite_export._targets.litertlm import graphs as static
from everlite_export._targets.lowering import Lowering
from everlite_export._tflite import writer
from everlite_export._tflite.graph import Graph

LENGTH = 40
START, END = "<start_of_turn>", "<end_of_turn>"


def graphs(checkpoint, length=LENGTH):
    described = _pipeline.describe(Source.find(checkpoint))
    layout = cache_layout(ordered(described.network.hidden), "float32")
    weights = _pipeline.run_text_passes(described, Options("float32", "float32"), None)
    return static.lower(described.network, weights, layout, length)


class _WritesFirst(static.StaticState):
    """Attention as Google's converters lower it: the cache's length is in shapes only, so LiteRT can replace it."""

    def attend(self, layer_index, q, k, v):
        g, heads, size, rows = self.graph, self.layout.heads, self.layout.head_size, self.rows
        width = q.shape[1]
        group = self.group_size(q, self.forms[layer_index])
        keys = self._written(f"kv_cache_k_{layer_index}", self.by_head(k, size), 2)
        values = self._written(f"kv_cache_v_{layer_index}", self.by_head(v, size).transpose(0, 1, 3, 2), 3)
        q = self.by_head(q, size).reshape(1, heads, group * rows, size)
        scores = g.matmul(q, keys, transpose_y=True).reshape(1, heads * group, rows, self.length)
        weights = g.softmax(scores + self.given_mask).reshape(1, heads, group * rows, self.length)
        result = g.matmul(weights, values, transpose_y=True)
        return result.reshape(1, heads * group, rows, size).transpose(0, 2, 1, 3).reshape(-1, width)

    def _written(self, name, new, axis):
        g = self.graph
        cache = g.input(name, (*new.shape[:axis], self.length, *new.shape[axis + 1 :]))
        corner = g.slice(self.positions, 0, 0, 1) * (np.arange(4) == axis)
        updated = g.apply("DYNAMIC_UPDATE_SLICE", [cache, new, corner], cache.shape)
        g.output(name, updated)
        return updated


def resizable_graphs(checkpoint, length, chunks=(8, 24)):
    described = _pipeline.describe(Source.find(checkpoint))
    network = described.network
    layout = cache_layout(ordered(network.hidden), "float32")
    weights = _pipeline.run_text_passes(described, Options("float32", "float32"), None)
    result = []
    for rows in (*chunks, 1):
        lowering = Lowering("decode" if rows == 1 else f"prefill_{rows}", network, weights)
        g = lowering.graph
        logits = lowering.run(network.logits, _WritesFirst(g, layout, rows, length))
        if rows == 1:
            g.output("logits", logits.reshape(1, 1, network.logits.width))
        result.append(g)
    return result


def named(tensors, name):
    return next(tensor for tensor in tensors if tensor.name == name)


def _computed_by(g, old, compute):
    """Makes `old` the result of operators that come before all others."""
    later, g.operators = [operator for operator in g.operators if operator.output is not old], []
    compute()
    g.operators[-1] = dataclasses.replace(g.operators[-1], output=old)
    g.operators += later
    g.inputs, old.name = [tensor for tensor in g.inputs if tensor is not old], ""


def bool_mask(g):
    mask = named(g.inputs, "mask")
    as_floats = lambda: g.apply("CAST", [g.input("mask", mask.shape, "bool")], mask.shape, dtype="float32")  # noqa: E731
    _computed_by(g, mask, lambda: (as_floats() - 1) * 1e9)


def no_mask(g):
    mask = named(g.inputs, "mask")
    g.inputs.remove(mask)
    mask.data = np.zeros(mask.shape, np.float32)


def old_layout(g):
    """[1, slots, heads, head size] for keys and values alike, under the other names."""
    for cache in [tensor for tensor in g.inputs if tensor.name.startswith("kv_cache")]:
        kind, layer = cache.name.split("_")[2:]
        out, back = ((0, 2, 1, 3), (0, 2, 1, 3)) if kind == "k" else ((0, 3, 1, 2), (0, 2, 3, 1))
        name, shape, result = f"{kind}_cache_{layer}", tuple(cache.shape[a] for a in out), named(g.outputs, cache.name)
        _computed_by(g, cache, lambda: g.input(name, shape).transpose(*back))  # noqa: B023
        g.outputs.remove(result)
        g.output(name, result.transpose(*out))


def split_embedder(some):
    """Edits the graphs to take embeddings, and returns the embedder's."""
    for g in some:
        lookup = next(operator for operator in g.operators if operator.code == "GATHER")
        g.inputs.remove(named(g.inputs, "tokens"))
        shape = lookup.output.shape
        _computed_by(g, lookup.output, lambda: g.input("embeddings", (1, *shape)).reshape(*shape))  # noqa: B023
    g = Graph("embedder")
    rows = g.gather(g.input("token_ids", (1, 1), "int32").reshape(1), lookup.inputs[0].data)
    g.output("embeddings", rows.reshape(1, 1, shape[1]))
    return [g]


def tflite(path, some):
    writer.write(path, some)
    return path


def pieces():
    """A SentencePiece model in Gemma's style: bytes for what it does not know, and turn markers as plain pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a a a"]),
        model_writer=model,
        model_type="char",
        vocab_size=264,
        hard_vocab_limit=False,
        byte_fallback=True,
        user_defined_symbols=[START, END],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        minloglevel=2,
    )
    return model.getvalue()


def metadata():
    result = llm_metadata_pb2.LlmMetadata()
    result.start_token.token_ids.ids.append(1)
    result.stop_tokens.add().token_str = END
    for part, role in [(result.prompt_templates.user, "user"), (result.prompt_templates.model, "model")]:
        part.prefix, part.suffix = f"{START}{role}\n", f"{END}\n"
    return result.SerializeToString()


def field(number, value):
    """One field of a protocol buffer: a small number, text, or a message."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def parameters():
    """MediaPipe's LlmParameters, as its bundler writes it when given each role's prefix and suffix."""
    user, model = (field(2, f"{START}{role}\n") + field(3, f"{END}\n") for role in ("user", "model"))
    single = field(2, f"{START}user\n") + field(3, f"{END}\n{START}model\n")
    return field(5, END) + field(6, "<s>") + field(8, single) + field(17, field(1, user) + field(2, model))


def task(path, graph, embedder=None, about=None, tokenizer=None):
    with path.open("wb") as file:
        file.write(bytes(4))  # as MediaPipe's bundler pads it
        with zipfile.ZipFile(file, "w") as archive:
            archive.write(graph, "TF_LITE_PREFILL_DECODE")
            if embedder:
                archive.write(embedder, "TF_LITE_EMBEDDER")
            archive.writestr("TOKENIZER_MODEL", tokenizer or pieces())
            archive.writestr("METADATA", parameters() if about is None else about)
    return path


def litertlm(path, graph, embedder=None):
    file = builder.LitertLmFileBuilder()
    for suffix, content, add in [
        (".pb", metadata(), file.add_llm_metadata),
        (".model", pieces(), file.add_sentencepiece_tokenizer),
    ]:
        path.with_suffix(suffix).write_bytes(content)
        add(str(path.with_suffix(suffix)))
    file.add_tflite_model(str(graph), builder.TfLiteModelType.PREFILL_DECODE)
    if embedder:
        file.add_tflite_model(str(embedder), builder.TfLiteModelType.EMBEDDER)
    with path.open("wb") as stream:
        file.build(stream)
    return path
