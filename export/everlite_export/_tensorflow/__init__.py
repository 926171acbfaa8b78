"""Exports a user's TensorFlow model. TensorFlow is slow to import, and only an extra installs it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from everlite import Rotary
from everlite.common.errors import extra
from everlite.format.bundle import PathLike


def require_tensorflow() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    extra("tensorflow", "tensorflow")


def from_tensorflow(
    model: Any,
    output: PathLike,
    *,
    tokenizer: PathLike,
    layers: int,
    heads: int,
    head_size: int,
    context: int = 2048,
    weights: str = "int8",
    rotary: Rotary | Sequence[Rotary | None] | None = None,
) -> Path:
    """Converts a step with explicit cache inputs, checks it against TensorFlow, and writes a bundle.

    model: a `tf.Module`, a Keras model, or a SavedModel's folder. docs/ecosystem.md has the contract.
    tokenizer: a `tokenizer.json`, a SentencePiece model, or a folder with one.
    layers, heads, head_size, context: the cache. `heads` counts those of the keys and values.
    weights: "float32" or "int8".
    rotary: how the keys are rotated, if they are. Without it, each eviction reads the kept tokens again.
    """
    require_tensorflow()
    from everlite_export._tensorflow.convert import convert

    return convert(model, output, Path(tokenizer), (layers, heads, context, head_size), weights, rotary)
