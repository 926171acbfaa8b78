"""Voice activity detection: the probability of speech in each frame of 32 ms.

An LSTM state that runs on for minutes can go deaf to short words. So a new one starts each second, listens for a
second, and then answers for a second. One that answered at once would take the start of a musical note for a voice.
"""

import functools
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from everlite._engine.lock import StepLock
from everlite._native.litert import CompiledModel, Tensors
from everlite.common.arrays import Array
from everlite.format.bundle import Bundle
from everlite.format.detector import CONTEXT, DETECTOR, FRAME, SIGNATURES, STATE_ROWS, STATE_WIDTH

__all__ = ["FRAME", "Detector", "DetectorState"]

RELAY_FRAMES = 32  # from the start of one LSTM state to that of the next


@dataclass(frozen=True, eq=False)
class DetectorState:
    """Nothing writes to its arrays."""

    held: Array  # the next frame's context, and as much of that frame as has come
    lstm: Array  # [2, STATE_WIDTH]: the state that answers, and the next
    age: int = 0  # frames that the next has heard


class _Signature:
    def __init__(self, model: CompiledModel, frames: int) -> None:
        samples = Tensors.zeros(["samples"], (frames, CONTEXT + FRAME))
        states = Tensors.zeros(["state", "new_state"], (STATE_ROWS, STATE_WIDTH))
        probabilities = Tensors.zeros(["probabilities"], (frames, 1))
        self._call = model.bind(SIGNATURES[frames], [samples, states, probabilities])
        self._samples = samples.stack[0]
        self._state = states.stack[0]
        self._new_state = states.stack[1]
        self._probabilities = probabilities.stack[0]

    def run(self, lstm: Array, windows: Array) -> tuple[Array, Array]:
        self._samples[...] = windows
        self._state[...] = lstm
        self._call()
        return self._new_state.copy(), self._probabilities[:, 0].copy()


class Detector:
    """It keeps nothing of any stream, so any thread may use it, and a call that is interrupted can be made again."""

    def __init__(self, model: CompiledModel) -> None:
        self._model = model
        self._signatures = {frames: _Signature(model, frames) for frames in SIGNATURES}
        self._locks: dict[int, StepLock] = {}  # by process, so that a forked child starts with a free one
        self.initial = DetectorState(np.zeros(CONTEXT, np.float32), np.zeros((STATE_ROWS, STATE_WIDTH), np.float32))

    @classmethod
    def open(cls, bundle: Bundle[Any]) -> "Detector | None":
        """None if the bundle has none."""
        if DETECTOR not in bundle.manifest.files:
            return None
        return cls(CompiledModel(bundle.open(DETECTOR), threads=1))

    def run(self, state: DetectorState, samples: Array) -> tuple[DetectorState, Array]:
        """Takes float32 samples at 16 kHz. Returns the next state, and a probability for each frame that they end."""
        held = np.concatenate([state.held, samples], dtype=np.float32)
        frames = (len(held) - CONTEXT) // FRAME
        probabilities = np.empty(frames, np.float32)
        if not frames:
            return DetectorState(held, state.lstm, state.age), probabilities
        windows = sliding_window_view(held, CONTEXT + FRAME)[::FRAME]
        lock = self._locks.setdefault(os.getpid(), StepLock())
        lstm = state.lstm
        done = 0
        age = state.age
        while done < frames:  # the lock is taken for each call, so a live stream never waits for a file
            size = max(size for size in SIGNATURES if size <= min(frames - done, RELAY_FRAMES - age))
            step = functools.partial(self._signatures[size].run, lstm, windows[done : done + size])
            lstm, probabilities[done : done + size] = lock.run(step)
            done += size
            age = (age + size) % RELAY_FRAMES
            if not age:
                lstm = np.stack([lstm[1], self.initial.lstm[1]])
        return DetectorState(held[frames * FRAME :].copy(), lstm, age), probabilities

    def close(self) -> None:
        self._model.close()
