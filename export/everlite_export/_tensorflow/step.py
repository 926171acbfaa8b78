"""A user's step function, checked against its contract."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from everlite import Error
from everlite.common.arrays import Array
from everlite.common.errors import first_line
from everlite.format.layout import MASK_VALUE

_PROBE = 6  # tokens


def _function(model: Any) -> Callable[[dict[str, Any]], Any]:
    if isinstance(model, str | os.PathLike):
        try:
            model = tf.saved_model.load(os.fspath(model))
        except (OSError, ValueError, tf.errors.OpError) as error:
            raise Error(f"{model} is not a SavedModel ({first_line(error)})") from None
    signatures = getattr(model, "signatures", {})
    name = next((name for name in ("step", "serving_default") if name in signatures), None)
    if name:
        return lambda inputs: model.signatures[name](**inputs)
    function = getattr(model, "step", model)
    if not callable(function):
        raise Error("the model must be callable, or have a method or a signature named step")
    return function  # type: ignore[no-any-return]


class Step:
    def __init__(self, model: Any, shape: tuple[int, int, int, int]) -> None:
        """shape: layers, heads, slots, head size."""
        self._function = _function(model)
        self.cache_shape = shape[1:]
        self.names = [f"{kind}_{layer}" for kind in "kv" for layer in range(shape[0])]

    def __call__(self, tokens: Any, positions: Any, mask: Any, caches: Mapping[str, Any]) -> Mapping[str, Any]:
        inputs = {"tokens": tokens, "positions": positions, "mask": mask, **caches}
        try:
            outputs = self._function({name: tf.convert_to_tensor(value) for name, value in inputs.items()})
        except Exception as error:  # the user's code can fail in any way
            given = ", ".join(f"{name} {list(value.shape)}" for name, value in list(inputs.items())[:4])
            raise Error(
                f"the step fails on {given}, ...: {type(error).__name__}: {' '.join(str(error).split())[-400:]}"
            ) from error
        if not isinstance(outputs, Mapping):
            raise Error(f"the step must return a dictionary of logits, {self.names[0]} and so on")
        rows = tokens.shape[0]
        heads, _, size = self.cache_shape
        for name, shape in {"logits": (rows, None), **dict.fromkeys(self.names, (heads, rows, size))}.items():
            if not tf.is_tensor(outputs.get(name)):
                raise Error(f"the step returns no {name}, only {', '.join(map(str, outputs)):.200}")
            if outputs[name].dtype != tf.float32 or not outputs[name].shape.is_compatible_with(shape):
                found = f"{outputs[name].dtype.name} {outputs[name].shape}"
                raise Error(f"for {rows} tokens the step returns {name} as {found}, and it must be float32 {shape}")
        return outputs

    def logits(self, pieces: Sequence[Sequence[int]], filler: float = 0) -> Array:
        """Run eagerly, a piece at a time. `filler` is in the slots that the mask hides."""
        results: list[Array] = []
        caches = {name: np.full(self.cache_shape, filler, np.float32) for name in self.names}
        slots = self.cache_shape[1]
        for piece in pieces:
            start = sum(map(len, results))
            rows = len(piece)
            seen = np.hstack([np.tile(np.arange(slots) < start, (rows, 1)), np.tri(rows, dtype=bool)])
            positions = np.arange(start, start + rows, dtype=np.int32)
            mask = np.where(seen, 0, MASK_VALUE).astype(np.float32)
            outputs = self(np.array(piece, np.int32), positions, mask, caches)
            for name, cache in caches.items():
                cache[:, start : start + rows] = outputs[name]
            results.append(outputs["logits"].numpy())
        return np.concatenate(results)

    def check(self) -> tuple[list[int], Array]:
        """Returns some tokens and their logits."""
        ids = np.linspace(1, self.logits([[0]]).shape[1] - 1, _PROBE, dtype=int).tolist()
        whole = self.logits([ids])
        single = [[token] for token in ids]
        if not np.isfinite(whole).all():
            raise Error("the step's logits are not finite")
        tolerance = 1e-3 * np.abs(whole).max()
        if np.abs(self.logits([ids], filler=1) - whole).max() > tolerance:
            raise Error("the step reads slots that its mask hides; add the mask to the scores")
        if np.abs(self.logits(single) - whole).max() > tolerance:
            raise Error(
                "the step gives other logits token by token than at once; check its use of positions and caches"
            )
        return ids, whole
