"""Times the voice detector against Silero's own ONNX model for whole recordings, each on one thread."""

import functools
import importlib.metadata
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from absl import app, flags
from numpy.lib.stride_tricks import sliding_window_view

import everlite
import everlite_export
from common import THREADS, interleaved, print_machine, print_table, work_folder
from everlite.common.arrays import Array
from everlite.format.detector import CONTEXT, FRAME, STATE_WIDTH
from everlite.format.manifest import RATE

SECONDS = 30
CASES = {"A whole recording": SECONDS * RATE, "Live, a frame at a time": FRAME}  # samples in each call
CHECKPOINT = Path(__file__).parents[1] / "tests/fixtures/digits"  # any speech model will do


def milliseconds(work: Callable[[], None]) -> float:
    start = time.thread_time()
    work()
    return 1000 * (time.thread_time() - start)


def ours(model: everlite.SpeechModel, samples: Array, size: int) -> None:
    assert model.detector
    state = model.detector.initial
    for start in range(0, len(samples), size):
        state, _ = model.detector.run(state, samples[start : start + size])


def theirs(session: onnxruntime.InferenceSession, samples: Array, size: int) -> None:
    windows = sliding_window_view(np.pad(samples, (CONTEXT, 0)), CONTEXT + FRAME)[::FRAME]
    hidden = np.zeros((1, 1, STATE_WIDTH // 2), np.float32)
    cell = hidden.copy()
    frames = size // FRAME
    for start in range(0, len(windows), frames):
        inputs = {"input": np.ascontiguousarray(windows[start : start + frames]), "h": hidden, "c": cell}
        _, hidden, cell = session.run(["speech_probs", "hn", "cn"], inputs)


def main(_: list[str]) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    graph = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    session = onnxruntime.InferenceSession(str(graph), options)
    samples = np.random.default_rng(0).normal(0, 0.1, SECONDS * RATE).astype(np.float32)
    rows = []
    bundle = everlite_export.export(CHECKPOINT, work_folder() / "detector")
    with everlite.load(bundle, lookahead=None, threads=1) as model:
        for label, size in CASES.items():
            works = {
                "everlite": functools.partial(ours, model, samples, size),
                "ONNX Runtime": functools.partial(theirs, session, samples, size),
            }
            costs = interleaved({name: functools.partial(milliseconds, work) for name, work in works.items()})
            rows.append([label, *(f"{costs[name]:.1f}" for name in works)])
    print_table([f"CPU milliseconds for {SECONDS} s", "everlite", "ONNX Runtime"], rows)
    print_machine("Silero VAD")


if __name__ == "__main__":
    flags.set_default(THREADS, 1)
    app.run(main)
