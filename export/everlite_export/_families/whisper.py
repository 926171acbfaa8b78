"""Whisper, of any size: an encoder over a window of log-mel frames, and a decoder that attends to it."""

import itertools

import numpy as np

from everlite_export import _ops as ops
from everlite_export import nn
from everlite_export._checkpoint.matrix import Matrix
from everlite_export._families.whisper_config import Sizes, Stack
from everlite_export._ops import Node
from everlite_export._ops.network import POSITIONS, Seq2SeqNetwork

_EPS = 1e-5


def _convolution(m: nn.Builder, x: Node, name: str, width: int, stride: int) -> Node:
    matrix = m.matrix(f"{name}.weight", width, x.width, 3)
    by_tap = matrix.on_inputs(lambda band: band.reshape(-1, x.width, 3).swapaxes(1, 2).reshape(band.shape))
    return ops.Linear([ops.Unfold.of(x, stride)], width, by_tap, m.tensor(f"{name}.bias", width))


def _qkv(m: nn.Builder, h: Node, name: str) -> tuple[Node, Node, Node]:
    q = m.linear(h, f"{name}.q_proj", h.width, bias=True)
    k = m.linear(h, f"{name}.k_proj", h.width)
    v = m.linear(h, f"{name}.v_proj", h.width, bias=True)
    return q, k, v


def _mlp(m: nn.Builder, x: Node, layer: str, stack: Stack) -> Node:
    h = m.layer_norm(x, f"{layer}.final_layer_norm", _EPS)
    h = m.activate(m.linear(h, f"{layer}.fc1", stack.intermediate_size, bias=True), "gelu")
    return m.linear(h, f"{layer}.fc2", x.width, bias=True)


def _encoder(m: nn.Builder, s: Sizes) -> list[Node]:
    """The first layer's input, and each layer's output."""
    x: Node = ops.Input([], s.mel_bins, "mels")
    x = m.activate(m.exact(_convolution(m, x, "model.encoder.conv1", s.width, stride=1)), "gelu")
    x = m.activate(_convolution(m, x, "model.encoder.conv2", s.width, stride=2), "gelu")
    x = m.exact(m.embed_positions("model.encoder.embed_positions", s.frames, s.width)) + x
    boundaries = [x]
    for index in range(s.encoder.layers):
        layer = f"model.encoder.layers.{index}"
        h = m.layer_norm(x, f"{layer}.self_attn_layer_norm", _EPS)
        h = m.attend_all(*_qkv(m, h, f"{layer}.self_attn"), s.encoder.head_dim)
        x += m.linear(h, f"{layer}.self_attn.out_proj", s.width, bias=True)
        x += _mlp(m, x, layer, s.encoder)
        boundaries.append(x)
    return boundaries


def _cross(m: nn.Builder, s: Sizes) -> Node:
    """One product gives the keys of all the decoder's layers, and then their values."""
    names = [f"model.decoder.layers.{index}.encoder_attn" for index in range(s.decoder.layers)]
    parts = [m.matrix(f"{name}.{kind}_proj.weight", s.width, s.width) for kind in "kv" for name in names]
    value_bias = np.concatenate([m.tensor(f"{name}.v_proj.bias", s.width) for name in names])
    shape = len(parts) * s.width, s.width
    matrix = Matrix("cross", shape, lambda: itertools.chain.from_iterable(part.bands() for part in parts))
    bias = np.concatenate([np.zeros_like(value_bias), value_bias])
    return ops.Linear([ops.Input([], s.width, "frames")], len(bias), matrix, bias)


def _decoder(m: nn.Builder, s: Sizes, alignment_heads: list[list[int]]) -> dict[str, Node]:
    head_dim = s.decoder.head_dim
    x = m.embed("model.decoder.embed_tokens", s.vocab_size, s.width)
    positions = m.matrix("model.decoder.embed_positions.weight", s.max_position, s.width)
    x += m.exact(ops.Embed.of(POSITIONS, positions))
    queries = []
    for index in range(s.decoder.layers):
        layer = f"model.decoder.layers.{index}"
        h = m.layer_norm(x, f"{layer}.self_attn_layer_norm", _EPS)
        h = m.attend(*_qkv(m, h, f"{layer}.self_attn"), head_dim)
        x += m.linear(h, f"{layer}.self_attn.out_proj", s.width, bias=True)
        h = m.layer_norm(x, f"{layer}.encoder_attn_layer_norm", _EPS)
        q = m.scale(m.linear(h, f"{layer}.encoder_attn.q_proj", s.width, bias=True), head_dim**-0.5)
        queries.append(q)
        h = ops.AttendCross([q], s.width, head_dim, index)
        x += m.linear(h, f"{layer}.encoder_attn.out_proj", s.width, bias=True)
        x += _mlp(m, x, layer, s.decoder)
    aligning = [ops.Slice.of(queries[at], head * head_dim, (head + 1) * head_dim) for at, head in alignment_heads]
    return {"hidden": ops.Output.of(x), "queries": ops.Join.of(list(aligning))}


def build(m: nn.Builder, s: Sizes, alignment_heads: list[list[int]]) -> Seq2SeqNetwork:
    boundaries = _encoder(m, s)
    frames = m.layer_norm(boundaries[-1], "model.encoder.layer_norm", _EPS)
    decoder = _decoder(m, s, alignment_heads)
    h = m.layer_norm(ops.Input([], s.width, "hidden"), "model.decoder.layer_norm", _EPS)
    return Seq2SeqNetwork(
        boundaries=boundaries,
        encoder={"frames": ops.Output.of(frames)},
        cross={"cross_kv": ops.Output.of(_cross(m, s))},
        decoder=decoder,
        head={"logits": ops.Output.of(m.head(h, "proj_out", s.tie_word_embeddings))},
    )
