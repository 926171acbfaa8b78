"""A Nemotron of the published size with random weights, against transformers, ONNX Runtime and itself."""

import functools
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

import everlite
from common import THREADS, interleaved, print_machine, print_table, resident_megabytes, run, work_folder
from everlite._speech.backend import HostSpeechBackend
from everlite.format.bundle import open_bundle

MINUTES = flags.DEFINE_integer("minutes", 60, "Length of the stream whose step time and memory are watched.")
ENCODER_ONLY = flags.DEFINE_bool("encoder_only", False, "Measure only the encoder's step, against ONNX Runtime.")

RATE = 16_000  # Hz
FRAME = 1280  # samples
LOOKAHEAD = 6  # frames


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def live(model: everlite.SpeechModel, sound: Any, count: int = 1) -> float:
    """The real-time factor of `count` streams, pushed a chunk at a time."""
    streams = [model.stream() for _ in range(count)]
    size = FRAME * (model.lookahead + 1)
    model.prepare(count)
    pieces = sound[: len(sound) // size * size].reshape(-1, size)
    return sum(seconds(model.push, dict.fromkeys(streams, piece)) for piece in pieces) * RATE / int(pieces.size)


def transformers_stream(checkpoint: Path, sound: Any) -> Callable[[], float]:
    import torch
    import transformers

    torch.set_num_threads(THREADS.value)
    model = transformers.Nemotron3_5AsrForRNNT.from_pretrained(checkpoint, dtype=torch.float32).eval()
    model.generation_config.decoder_start_token_id = model.config.blank_token_id
    extractor = transformers.NemotronAsrStreamingFeatureExtractor(128)
    size = 8 * (LOOKAHEAD + 1)
    mels = extractor(sound, sampling_rate=RATE, return_tensors="pt").input_features
    ends = range(size - 7, mels.shape[1], size)
    options = {"num_lookahead_tokens": LOOKAHEAD, "prompt_ids": torch.tensor([3]), "max_new_tokens": 10_000}

    def stream() -> None:
        model.generate(input_features=(mels[:, max(0, end - size) : end] for end in ends), **options)

    return lambda: seconds(stream) / (len(ends) * size / 100)


def encoder_steps(folder: Path, checkpoint: Path, sound: Any) -> dict[str, float]:
    """Seconds. No public call runs the encoder alone, so this takes the buffers of a stream's last step."""
    from onnx_encoder import onnx_step

    bundle: Any = open_bundle(folder)
    backend = HostSpeechBackend(bundle, LOOKAHEAD, THREADS.value)
    live(everlite.SpeechModel(bundle, LOOKAHEAD, THREADS.value, backend), sound)
    buffers = backend.load().encoder.buffers(1, LOOKAHEAD + 1)
    inputs = buffers.arrays | {f"conv_{i}": rows for i, rows in enumerate(buffers.convolution)}
    for kind, stack in zip("kv", np.split(buffers.kv, 2), strict=True):
        inputs |= {f"{kind}_{i}": rows for i, rows in enumerate(stack)}
    theirs = onnx_step(checkpoint, inputs, LOOKAHEAD + 1, THREADS.value)
    agreement = np.corrcoef(theirs()[0].ravel(), inputs["frames"].ravel())[0, 1]
    print(f"correlation of the two encoders' frames: {agreement:.3f}", file=sys.stderr)
    if not agreement > 0.8:
        sys.exit("ONNX Runtime does not compute the same step")

    def typical(step: Callable[[], object]) -> float:
        return float(np.median([seconds(step) for _ in range(9)]))

    return interleaved({"ours": functools.partial(typical, buffers.call), "onnx": functools.partial(typical, theirs)})


def encoder_row(folder: Path, checkpoint: Path, sound: Any) -> list[str]:
    ours, theirs = encoder_steps(folder, checkpoint, sound).values()
    return ["Encoder step: ours, ONNX Runtime", f"{ours * 1e3:.0f} ms, {theirs * 1e3:.0f} ms ({theirs / ours:.2f}x)"]


def long_stream(model: everlite.SpeechModel, sound: Any) -> list[list[str]]:
    """An old stream and a minute-old one take turns, so that the machine's drift falls on both."""
    minute = np.resize(sound, 60 * RATE)
    size = FRAME * (LOOKAHEAD + 1)
    old = model.stream(live=False)
    young = model.stream(live=False)
    young.push(minute)
    sizes = []
    for _ in range(MINUTES.value):
        old.push(minute)
        sizes.append(resident_megabytes())
    piece = np.resize(sound, 16 * size)
    times = interleaved({"old": lambda: seconds(old.push, piece), "young": lambda: seconds(young.push, piece)})
    return [
        [f"Step time after {MINUTES.value} minutes, against after one", f"{times['old'] / times['young']:.2f}x"],
        [f"Resident MB after one minute, and after {MINUTES.value}", f"{sizes[0]:.0f}, {sizes[-1]:.0f}"],
    ]


def main(_: list[str]) -> None:
    checkpoint = work_folder() / "nemotron-random"
    bundle = work_folder() / "nemotron-random-int8"
    if not (checkpoint / "sound.npy").exists():
        tests = Path(__file__).parents[1] / "tests"
        subprocess.run([sys.executable, "-m", "support.tiny_speech", checkpoint.resolve()], cwd=tests, check=True)
    sound = np.load(checkpoint / "sound.npy")
    command = [sys.executable, "-m", "everlite_cli"]
    raw = work_folder() / "sound.raw"
    raw.write_bytes((sound * 32767).astype("<i2").tobytes())
    export = run(*command, "export", checkpoint, "-o", bundle)
    if ENCODER_ONLY.value:
        print_table(["int8", "Measured"], [encoder_row(bundle, checkpoint, sound[: 6 * RATE])])
        print_machine("Nemotron 3.5's shapes")
        return
    running = run(*command, "transcribe", bundle, f"--raw={RATE}", stdin=raw)
    rows = [["Export", f"{export.seconds:.0f} s, {export.megabytes:.0f} MB"]]
    rows += [["Peak memory of `everlite transcribe`", f"{running.megabytes:.0f} MB"]]

    load = functools.partial(everlite.load, bundle, threads=THREADS.value)
    model = load(lookahead=LOOKAHEAD)
    short = sound[: 6 * RATE]
    rows += [["Tokens a second of audio", f"{len(model.transcribe(sound).tokens) * RATE / len(sound):.1f}"]]
    if MINUTES.value:
        rows += long_stream(model, sound)
    contestants: dict[str, Callable[[], float]] = {
        f"{80 * (ahead + 1)} ms": functools.partial(live, load(lookahead=ahead), short) for ahead in (0, 3, 6, 13)
    }
    contestants["four streams"] = functools.partial(live, load(lookahead=LOOKAHEAD), short, 4)
    contestants["whole file"] = lambda: seconds(model.transcribe, sound) * RATE / len(sound)
    contestants["transformers, float32"] = transformers_stream(checkpoint, short)
    factors = interleaved(contestants)
    rows += [[f"Real-time factor: {name}", f"{f:.3f} ({f / factors['560 ms']:.2f}x)"] for name, f in factors.items()]
    rows += [encoder_row(bundle, checkpoint, short)]
    print_table(["int8; ratios are to 560 ms chunks", "Measured"], rows)
    print_machine("Nemotron 3.5's shapes")


if __name__ == "__main__":
    app.run(main)
