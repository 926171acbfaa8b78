"""Exports a small Keras decoder, and has it write past its context. Its weights are random, so the text is too.

python examples/keras_decoder.py FOLDER_WITH_TOKENIZER OUTPUT
"""

import json
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import everlite
import everlite_export

LAYERS = 2
HEADS = 2
HEAD_SIZE = 16
WIDTH = 64
CONTEXT = 48
ROTARY = everlite.Rotary.from_base(10_000, HEAD_SIZE)


def rotate(x: Any, positions: Any) -> Any:
    angles = tf.cast(positions, tf.float32)[:, None] * np.array(ROTARY.frequencies, np.float32)
    a, b = tf.split(x, 2, -1)
    cos = tf.cos(angles)
    sin = tf.sin(angles)
    return tf.concat([a * cos - b * sin, b * cos + a * sin], -1)


class Block(keras.layers.Layer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norms = [keras.layers.LayerNormalization() for _ in range(2)]
        self.qkv = keras.layers.Dense(3 * HEADS * HEAD_SIZE)
        self.out = keras.layers.Dense(WIDTH)
        self.up = keras.layers.Dense(2 * WIDTH, "relu")
        self.down = keras.layers.Dense(WIDTH)

    def call(self, x: Any, positions: Any, bias: Any, keys: Any, values: Any) -> tuple[Any, Any, Any]:
        """x: [rows, width]. keys, values: [heads, slots, head size]. Returns x, and the new keys and values."""
        heads = tf.transpose(tf.reshape(self.qkv(self.norms[0](x)), (-1, 3 * HEADS, HEAD_SIZE)), (1, 0, 2))
        q, k, v = tf.split(heads, 3)
        q = rotate(q, positions)
        k = rotate(k, positions)
        scores = tf.matmul(q, tf.concat([keys, k], 1), transpose_b=True) / HEAD_SIZE**0.5
        attended = tf.matmul(tf.nn.softmax(scores + bias), tf.concat([values, v], 1))
        x += self.out(tf.reshape(tf.transpose(attended, (1, 0, 2)), (-1, HEADS * HEAD_SIZE)))
        return x + self.down(self.up(self.norms[1](x))), k, v


class Decoder(keras.Model):  # type: ignore[misc]
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = keras.layers.Embedding(vocabulary, WIDTH, keras.initializers.RandomNormal(stddev=1))
        self.blocks = [Block() for _ in range(LAYERS)]
        self.head = keras.layers.Dense(vocabulary)

    def call(self, inputs: dict[str, Any]) -> dict[str, Any]:
        x = self.embedding(inputs["tokens"])
        outputs = {}
        for i, block in enumerate(self.blocks):
            caches = inputs[f"k_{i}"], inputs[f"v_{i}"]
            x, outputs[f"k_{i}"], outputs[f"v_{i}"] = block(x, inputs["positions"], inputs["mask"], *caches)
        return {"logits": self.head(x), **outputs}


def main(tokenizer: str, output: str) -> None:
    file = json.loads(Path(tokenizer, "tokenizer.json").read_bytes())
    vocabulary = max([len(file["model"]["vocab"]), *(token["id"] + 1 for token in file["added_tokens"])])
    cache = {"layers": LAYERS, "heads": HEADS, "head_size": HEAD_SIZE, "context": CONTEXT}
    bundle = everlite_export.from_tensorflow(Decoder(vocabulary), output, tokenizer=tokenizer, rotary=ROTARY, **cache)  # type: ignore[arg-type]
    with everlite.load(bundle) as model:
        result = model.generate("Once upon a time", 3 * CONTEXT, ignore_stop_tokens=True)
    print(f"{len(result.tokens)} tokens, {result.stats.evictions} evictions: {result.text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
