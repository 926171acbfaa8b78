"""Wraps a step in LiteRT-LM's contract, converts it with TensorFlow's converter, and imports the result."""

import contextlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

import everlite
from everlite import Error, Rotary
from everlite.common import checks
from everlite.common.errors import file_errors
from everlite.foreign import importing
from everlite.format import destination
from everlite.format.bundle import PathLike
from everlite.format.layout import MASK_VALUE
from everlite_export._tensorflow.chatter import stderr_to_log
from everlite_export._tensorflow.step import Step

_PREFILL = 16  # rows
_TOLERANCES = {"float32": 1e-3, "int8": 0.15}  # of the logits' error, against their spread


def _signature(step: Step, rows: int) -> Any:
    heads, slots, size = step.cache_shape
    own = np.where(np.tri(rows, dtype=bool), 0, MASK_VALUE).astype(np.float32)

    def run(tokens: Any, input_pos: Any, mask: Any, **caches: Any) -> dict[str, Any]:
        start = input_pos[0]
        by_name = {name: caches[f"kv_cache_{name}"] for name in step.names}
        earlier = tf.where(tf.range(slots) < start, tf.maximum(mask[0, 0], MASK_VALUE), MASK_VALUE)
        unbatched = {name: cache[0] for name, cache in by_name.items()}
        outputs = step(tokens[0], input_pos, tf.concat([earlier, own], 1), unbatched)
        results = {"logits": tf.reshape(outputs["logits"], (1, 1, -1))} if rows == 1 else {}
        for name, cache in by_name.items():
            new = tf.reshape(outputs[name], (1, heads, rows, size))
            results[f"kv_cache_{name}"] = xla.dynamic_update_slice(cache, new, tf.stack([0, 0, start, 0]))
        return results

    specs = {
        "tokens": ((1, rows), tf.int32),
        "input_pos": ((rows,), tf.int32),
        "mask": ((1, 1, rows, slots), tf.float32),
    }
    specs |= {f"kv_cache_{name}": ((1, heads, slots, size), tf.float32) for name in step.names}
    return tf.function(run).get_concrete_function(
        **{name: tf.TensorSpec(*spec, name=name) for name, spec in specs.items()}
    )


def _tflite(step: Step, weights: str, scratch: Path) -> bytes:
    signatures = {f"prefill_{_PREFILL}": _signature(step, _PREFILL), "decode": _signature(step, 1)}
    module = tf.Module()
    module.captured = [variable for function in signatures.values() for variable in function.variables]
    try:
        with stderr_to_log(), contextlib.redirect_stdout(io.StringIO()):
            tf.saved_model.save(module, os.fspath(scratch), signatures)
            converter = tf.lite.TFLiteConverter.from_saved_model(os.fspath(scratch))
            converter.optimizations = [tf.lite.Optimize.DEFAULT] if weights == "int8" else []
            return bytes(converter.convert())
    except Exception as error:  # the converter's own kinds are private
        raise Error(f"TensorFlow cannot convert the step: {' '.join(str(error).split())[-500:]}") from error


def convert(
    model: Any,
    output: PathLike,
    tokenizer: Path,
    shape: tuple[int, int, int, int],
    weights: str,
    rotary: Rotary | Sequence[Rotary | None] | None,
) -> Path:
    for name, value, low in zip(("layers", "heads", "context", "head_size"), shape, (1, 1, _PREFILL, 1), strict=True):
        checks.integer(name, value, low, 1 << 20)
    if weights not in _TOLERANCES:
        raise Error(f"weights cannot be {weights!r:.40}; supported: {', '.join(_TOLERANCES)}")
    step = Step(model, shape)
    folder = Path(os.path.realpath(output))
    ids, expected = step.check()
    with file_errors(f"write {folder}"), destination.publishing(folder, ours=False) as new:
        graph = new.with_name("step.tflite")
        graph.write_bytes(_tflite(step, weights, new.with_name("saved")))
        about = {"source": folder.name, "model_type": "tensorflow", "weights": weights}
        try:
            importing.write_bundle(graph, tokenizer, new, about, importing.per_layer(rotary, shape[0]))
        except Error as error:
            raise Error(f"the converted step cannot be used: {error}") from None
        with everlite.load(new) as loaded:
            session = loaded.session()
            session.feed(ids[:-2])
            error_size = np.std(session.logits(ids[-2:]) - expected[-2:]) / np.std(expected[-2:])
        if not error_size <= _TOLERANCES[weights]:
            raise Error(f"the converted graph's logits differ from TensorFlow's by {error_size:.1%} of their spread")
    return folder
