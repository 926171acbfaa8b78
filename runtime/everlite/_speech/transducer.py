"""Greedy RNN-T decoding."""

from dataclasses import dataclass

import numpy as np

from everlite._native.litert import CompiledModel, Tensors
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.manifest import JOINT_ROWS, SpeechManifest


@dataclass(frozen=True)
class Prediction:
    """The predictor after the tokens so far."""

    state: Array  # [1, each layer's hidden and cell state]
    output: Array  # [1, width]


class Transducer:
    def __init__(self, model: CompiledModel, manifest: SpeechManifest) -> None:
        self._manifest, width = manifest, manifest.decoder_width
        token, states = Tensors.zeros(["token"], (1,), np.int32), 2 * manifest.decoder_layers * width
        state, output = Tensors.zeros(["state", "new_state"], (1, states)), Tensors.zeros(["prediction"], (1, width))
        frames = Tensors.zeros(["frames"], (JOINT_ROWS, width))
        logits = Tensors.zeros(["logits"], (JOINT_ROWS, manifest.vocabulary))
        self._predict = model.bind("predict", [token, state, output])
        self._joint = model.bind("joint", [frames, output, logits])
        self._token, self._output, self._frames, self._logits = (t.stack[0] for t in (token, output, frames, logits))
        self._state, self._new_state = state.stack

    def _after(self, token: int, state: Array | float) -> Prediction:
        self._token[0], self._state[...] = token, state
        self._predict()
        return Prediction(self._new_state.copy(), self._output.copy())

    def decode(self, frames: Array, prediction: Prediction | None) -> tuple[list[tuple[int, int]], Prediction]:
        """Tokens with the index of their frame. Most frames are blank, so several are tried at once."""
        blank, tokens = self._manifest.blank, []
        prediction = prediction or self._after(blank, 0)
        self._output[...] = prediction.output
        at = emitted = 0  # `emitted` counts the tokens of frame `at`
        while len(ahead := frames[at : at + JOINT_ROWS]):
            self._frames[: len(ahead)] = ahead
            self._joint()
            best = self._logits[: len(ahead)].argmax(axis=1).tolist()
            if not np.isfinite(self._logits[0, best[0]]):
                raise Error("the model's scores are not finite; export it again")
            blanks = next((index for index, token in enumerate(best) if token != blank), len(best))
            at, emitted = at + blanks, 0 if blanks else emitted
            if blanks < len(best):
                tokens.append((best[blanks], at))
                prediction, emitted = self._after(best[blanks], prediction.state), emitted + 1
                if emitted == self._manifest.max_symbols:
                    at, emitted = at + 1, 0
        return tokens, prediction
