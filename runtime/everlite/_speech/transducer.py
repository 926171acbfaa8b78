"""Greedy RNN-T decoding."""

from dataclasses import dataclass

import numpy as np

from everlite._native.litert import CompiledModel, Tensors
from everlite._speech.voice import Prediction
from everlite.common.arrays import Array
from everlite.common.errors import Error
from everlite.format.manifest import JOINT, JOINT_ROWS, PREDICT, SpeechManifest


@dataclass(frozen=True)
class Decoded:
    tokens: list[tuple[int, int]]  # each with the index of its frame
    prediction: Prediction  # after them


class Transducer:
    def __init__(self, model: CompiledModel, manifest: SpeechManifest) -> None:
        self._blank = manifest.blank
        self._max_symbols = manifest.max_symbols
        width = manifest.decoder_width
        token = Tensors.zeros(["token"], (1,), np.int32)
        states = Tensors.zeros(["state", "new_state"], (1, 2 * manifest.decoder_layers * width))
        output = Tensors.zeros(["prediction"], (1, width))
        frames = Tensors.zeros(["frames"], (JOINT_ROWS, width))
        logits = Tensors.zeros(["logits"], (JOINT_ROWS, manifest.vocabulary))
        self._run_predictor = model.bind(PREDICT, [token, states, output])
        self._run_joint = model.bind(JOINT, [frames, output, logits])
        self._token = token.stack[0]
        self._state = states.stack[0]
        self._new_state = states.stack[1]
        self._output = output.stack[0]  # the predictor writes it, and the joint reads it
        self._frames = frames.stack[0]
        self._logits = logits.stack[0]

    def decode(self, frames: Array, prediction: Prediction) -> Decoded:
        if prediction.output is None:
            prediction = self._predict(self._blank, prediction)
        self._output[...] = prediction.output
        tokens = []
        frame = 0
        symbols = 0  # written on that frame
        while frame < len(frames):
            # Most frames are blank, so several are tried at once.
            for token in self._best_tokens(frames[frame : frame + JOINT_ROWS]):
                if token != self._blank:
                    tokens.append((token, frame))
                    prediction = self._predict(token, prediction)
                    symbols += 1
                if token == self._blank or symbols == self._max_symbols:
                    frame += 1
                    symbols = 0
                if token != self._blank:  # the later frames were scored with the old prediction
                    break
        return Decoded(tokens, prediction)

    def _predict(self, token: int, before: Prediction) -> Prediction:
        self._token[0] = token
        self._state[...] = before.state
        self._run_predictor()
        return Prediction(self._new_state.copy(), self._output.copy())

    def _best_tokens(self, frames: Array) -> list[int]:
        self._frames[: len(frames)] = frames
        self._run_joint()
        best: list[int] = self._logits[: len(frames)].argmax(axis=1).tolist()
        if not np.isfinite(self._logits[0, best[0]]):
            raise Error("the model's scores are not finite; export it again")
        return best
