"""A DFlash drafter in TensorFlow, run on many blocks of a text at once. Weights have the checkpoint's own names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from everlite.common.arrays import Array

EPSILON = 1e-6
THETA = 1e4
_MASK_VALUE = -1e30

Tensor = Any


@dataclass(frozen=True)
class Shape:
    width: int
    captures: int
    layers: int
    block: int

    @property
    def head_dim(self) -> int:
        return min(64, self.width // 4 * 2)

    @property
    def heads(self) -> int:
        """Keys and values have as many, since all that a mask learns of its context comes through them."""
        return self.width // self.head_dim

    @property
    def intermediate_size(self) -> int:
        return self.width // 24 * 32 or 32

    @property
    def frequencies(self) -> Array:
        return np.asarray(THETA ** (-np.arange(0, self.head_dim, 2) / self.head_dim), np.float32)

    def config(self, target_layers: int, vocab_size: int, max_position: int, draft_vocab_size: int) -> dict[str, Any]:
        return {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "hidden_size": self.width,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads,
            "head_dim": self.head_dim,
            "attention_bias": True,
            "rms_norm_eps": EPSILON,
            "rope_theta": THETA,
            "max_position_embeddings": max_position,
            "vocab_size": vocab_size,
            "draft_vocab_size": draft_vocab_size,
            "num_target_layers": target_layers,
            "block_size": self.block,
        }


def initial_weights(shape: Shape, head_inputs: Array) -> dict[str, Array]:
    """It starts by predicting the mean of `head_inputs` [rows, width], with each head looking a fixed way back.

    A short training would otherwise spend much of its time on learning where the last few tokens are.
    """
    random = np.random.default_rng(0)
    width = shape.width
    q_size = shape.heads * shape.head_dim

    def matrix(rows: int, columns: int, gain: float = 1) -> Array:
        return random.normal(0, gain * columns**-0.5, (rows, columns))

    gain = np.sqrt(np.square(head_inputs).mean(axis=0)) + 1e-3
    fast = shape.frequencies > 0.05
    weights = {"fc.weight": matrix(width, shape.captures * width), "hidden_norm.weight": np.ones(width)}
    weights["norm.weight"] = gain
    for layer in range(shape.layers):
        turns = -(1 + np.arange(shape.heads) % (shape.block + 1))[:, None] * shape.frequencies
        parts = {
            "self_attn.q_proj.weight": matrix(q_size, width, 0.3),
            "self_attn.q_proj.bias": 2 * np.hstack([np.cos(turns) * fast, np.sin(turns) * fast]).ravel(),
            "self_attn.k_proj.weight": matrix(q_size, width, 0.3),
            "self_attn.k_proj.bias": 2 * np.tile(np.hstack([fast, 0 * fast]), shape.heads),
            "self_attn.v_proj.weight": matrix(q_size, width),
            "self_attn.v_proj.bias": np.zeros(q_size),
            "self_attn.o_proj.weight": matrix(width, q_size, 0.3),
            "self_attn.o_proj.bias": head_inputs.mean(axis=0) / gain * (layer == shape.layers - 1),
            "self_attn.q_norm.weight": np.full(shape.head_dim, 1.6),
            "self_attn.k_norm.weight": np.full(shape.head_dim, 1.6),
            "mlp.gate_proj.weight": matrix(shape.intermediate_size, width),
            "mlp.up_proj.weight": matrix(shape.intermediate_size, width),
            "mlp.down_proj.weight": matrix(width, shape.intermediate_size, 0.3),
            "input_layernorm.weight": np.ones(width),
            "post_attention_layernorm.weight": np.ones(width),
        }
        weights |= {f"layers.{layer}.{name}": values for name, values in parts.items()}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def forward(w: Mapping[str, Tensor], shape: Shape, captures: Tensor, anchors: Tensor, blocks: Tensor) -> Tensor:
    """The final hidden states, [texts, anchors, block, width]. A block sees itself, and what is before its anchor.

    captures: [texts, length, captures * width]. anchors: [texts, anchors], positions. blocks: their embeddings.
    """
    texts = tf.shape(anchors)[0]
    count = tf.shape(anchors)[1]
    block = shape.block

    def linear(x: Tensor, name: str) -> Tensor:
        product = tf.matmul(x, w[f"{name}.weight"], transpose_b=True)
        return product + w[f"{name}.bias"] if f"{name}.bias" in w else product

    def norm(x: Tensor, name: str) -> Tensor:
        return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + EPSILON) * w[f"{name}.weight"]

    def heads(x: Tensor, name: str, positions: Tensor) -> Tensor:
        """[texts, heads, rows, head size]."""
        x = tf.transpose(tf.reshape(linear(x, f"{name}_proj"), [texts, -1, shape.heads, shape.head_dim]), [0, 2, 1, 3])
        if name.endswith("v"):
            return x
        angles = tf.cast(positions, tf.float32)[:, None, :, None] * shape.frequencies
        a, b = tf.split(norm(x, f"{name}_norm"), 2, -1)
        cos = tf.cos(angles)
        sin = tf.sin(angles)
        return tf.concat([a * cos - b * sin, b * cos + a * sin], -1)

    def by_block(x: Tensor) -> Tensor:
        return tf.reshape(x, [texts, shape.heads, count, block, -1])

    def by_row(x: Tensor) -> Tensor:
        return tf.reshape(x, [texts, shape.heads, count * block, -1])

    earlier = tf.range(tf.shape(captures)[1])[None]
    positions = tf.reshape(anchors[:, :, None] + tf.range(block), [texts, -1])
    mask = tf.where(earlier[:, None] < tf.repeat(anchors, block, axis=1)[:, :, None], 0.0, _MASK_VALUE)[:, None]
    feature = norm(linear(tf.reshape(captures, [-1, shape.captures * shape.width]), "fc"), "hidden_norm")
    x = tf.reshape(blocks, [-1, shape.width])
    for layer in (f"layers.{index}" for index in range(shape.layers)):
        u = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(u, f"{layer}.self_attn.{part}", positions) for part in "qkv")
        keys, values = (heads(feature, f"{layer}.self_attn.{part}", earlier) for part in "kv")
        q *= shape.head_dim**-0.5
        own = by_row(tf.matmul(by_block(q), by_block(k), transpose_b=True))
        weights = tf.nn.softmax(tf.concat([own, tf.matmul(q, keys, transpose_b=True) + mask], -1))
        own, context = tf.split(weights, [block, -1], -1)
        a = by_row(tf.matmul(by_block(own), by_block(v))) + tf.matmul(context, values)
        a = tf.reshape(tf.transpose(a, [0, 2, 1, 3]), [-1, shape.heads * shape.head_dim])
        x += linear(a, f"{layer}.self_attn.o_proj")
        u = norm(x, f"{layer}.post_attention_layernorm")
        gated = tf.nn.silu(linear(u, f"{layer}.mlp.gate_proj")) * linear(u, f"{layer}.mlp.up_proj")
        x += linear(gated, f"{layer}.mlp.down_proj")
    return tf.reshape(norm(x, "norm"), [texts, count, block, shape.width])
