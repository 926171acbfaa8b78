"""Voice detectors for tests. Outside `using`, an export in a test has none, and so needs no network."""

import contextlib

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.tiny_speech import sound

SILERO = None


def bursts(*seconds):
    """Silence and sound in turns, for so long each. The sound is never too quiet for `write_loudness`."""
    parts = [np.zeros(round(16000 * length), np.float32) for length in seconds]
    for index in range(1, len(parts), 2):
        parts[index] += sound(seconds[index], index) + 0.02 * np.sin(np.arange(len(parts[index])), dtype=np.float32)
    return np.concatenate(parts)


@contextlib.contextmanager
def using(weights):
    """Exports in the block get these weights, or SILERO's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("EVERLITE_DETECTOR", raising=False)
        if weights is not SILERO:
            patch.setenv("EVERLITE_DETECTOR", str(weights))
        yield


def write_loudness(path):
    """Weights in Silero's layout, for which speech is any frame above about -60 dB, and the two or so after it."""
    shapes = {"conv1": (128, 129, 3), "conv2": (64, 128, 3), "conv3": (64, 64, 3), "conv4": (128, 64, 3)}
    tensors = {}
    for name, shape in shapes.items():  # channel 0 is the sum of the magnitudes
        tensors[f"{name}.weight"] = np.zeros(shape)
        tensors[f"{name}.weight"][0, : 129 if name == "conv1" else 1] = 1
        tensors[f"{name}.bias"] = np.zeros(shape[0])
    angles = 2 * np.pi * np.arange(129)[:, None] * np.arange(256) / 256
    tensors["stft_conv.weight"] = (np.concatenate([np.cos(angles), -np.sin(angles)]) * np.hanning(256))[:, None]
    for side in ("ih", "hh"):
        tensors[f"lstm_cell.weight_{side}"] = np.zeros((512, 128))
        tensors[f"lstm_cell.bias_{side}"] = np.zeros(512)
    tensors["lstm_cell.bias_ih"][[0, 128, 384]] = 20, -0.7, 20  # the input, forget and output gates of unit 0
    tensors["lstm_cell.weight_ih"][256, 0] = 0.007
    tensors["final_conv.weight"] = np.zeros((1, 128, 1))
    tensors["final_conv.weight"][0, 0] = 60
    tensors["final_conv.bias"] = np.array([-6])
    save_file({name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}, path)
    return path
