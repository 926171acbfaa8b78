"""Adam in the eigenbasis of each matrix's gradients (one-sided SOAP; Vyas et al., 2024).

A drafter gets about a thousand steps, and this makes each go further than Adam's for little more work.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from everlite_export._training.network import Tensor

_BETA1 = 0.9
_BETA2 = 0.98
_REFRESH_EVERY = 25  # steps


class Optimizer:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self.state = {"steps": tf.Variable(0.0)}
        for name, weight in weights.items():
            self.state |= {f"{name}.{part}": tf.Variable(tf.zeros_like(weight)) for part in ("mean", "square")}
            if len(weight.shape) == 2:
                side = weight.shape[0 if self._wide(weight) else 1]
                self.state[f"{name}.gram"] = tf.Variable(tf.zeros((side, side)))
                self.state[f"{name}.basis"] = tf.Variable(tf.eye(side))

    @staticmethod
    def _wide(weight: Tensor) -> bool:
        """The inputs' side is the one to rotate, unless it is much the longer."""
        return bool(weight.shape[1] > 2 * weight.shape[0])

    def apply(self, gradients: Mapping[str, Tensor], rate: Tensor) -> None:
        steps = self.state["steps"].assign_add(1)
        for name, weight in self._weights.items():
            mean = self.state[f"{name}.mean"]
            square = self.state[f"{name}.square"]
            gradient = gradients[name]
            mean = mean.assign_add((1 - _BETA1) * (gradient - mean)) / (1 - _BETA1**steps)
            basis = self.state.get(f"{name}.basis")
            wide = basis is not None and self._wide(weight)
            if basis is not None:
                gram = self.state[f"{name}.gram"]
                gram.assign(_BETA2 * gram + tf.matmul(gradient, gradient, transpose_a=not wide, transpose_b=wide))
                gradient, mean = (
                    tf.matmul(basis, x, transpose_a=True) if wide else x @ basis for x in (gradient, mean)
                )
            square = square.assign_add((1 - _BETA2) * (gradient * gradient - square)) / (1 - _BETA2**steps)
            update = tf.clip_by_value(mean * tf.math.rsqrt(square + 1e-20), -2, 2)
            if basis is not None:
                update = basis @ update if wide else tf.matmul(update, basis, transpose_b=True)
            weight.assign_sub(rate * update)

    def refresh(self) -> None:
        """Call it after each step. Eigenvalues keep their order, so the second moments stay about right."""
        steps = int(self.state["steps"])
        if steps in (1, 4, 10) or not steps % _REFRESH_EVERY:
            for name in self._weights:
                if f"{name}.gram" in self.state:
                    self.state[f"{name}.basis"].assign(np.linalg.eigh(self.state[f"{name}.gram"].numpy())[1])
