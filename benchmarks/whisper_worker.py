"""One contender of whisper.py, in a process that imports no other, so that the peak memory is its own.

Each line of input is the path of a recording, and is answered with its transcript as a line of JSON.
"""

import json
import logging
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from absl import app, flags

LIBRARY = flags.DEFINE_enum("library", None, ["everlite", "faster-whisper"], "The contender.", required=True)
MODEL = flags.DEFINE_string("model", None, "The folder of a model in the library's format.", required=True)
THREADS = flags.DEFINE_integer("threads", None, "Threads of the model.", required=True)
BATCHED = flags.DEFINE_bool("batched", False, "Use faster-whisper's BatchedInferencePipeline.")
VAD = flags.DEFINE_bool("vad", False, "Use faster-whisper's voice detector.")

RATE = 16_000  # Hz
WINDOW = 30 * RATE  # samples
# As everlite decodes. A single temperature turns the fallback off.
GREEDY = {"beam_size": 1, "temperature": 0, "without_timestamps": True, "condition_on_previous_text": False}


def load_everlite() -> Callable[[str], str]:
    import everlite

    model: Any = everlite.load(MODEL.value, threads=THREADS.value)
    return lambda path: str(model.transcribe(path, "en").text)


def load_faster_whisper() -> Callable[[str], str]:
    import faster_whisper

    logging.getLogger("faster_whisper").setLevel(logging.WARNING)  # absl would show a line for each recording
    model = faster_whisper.WhisperModel(MODEL.value, device="cpu", compute_type="int8", cpu_threads=THREADS.value)
    if BATCHED.value:
        model = faster_whisper.BatchedInferencePipeline(model)

    def transcribe(path: str) -> str:
        samples = faster_whisper.decode_audio(path)
        options: dict[str, object] = {**GREEDY, "language": "en", "vad_filter": VAD.value}
        if BATCHED.value and not VAD.value:  # the pipeline cuts a long recording only with its detector
            cuts = [*range(0, len(samples), WINDOW), len(samples)]
            options["clip_timestamps"] = [{"start": start / RATE, "end": end / RATE} for start, end in pairwise(cuts)]
        segments, _ = model.transcribe(samples, **options)
        return " ".join(segment.text for segment in segments)

    return transcribe


def main(_: list[str]) -> None:
    transcribe = {"everlite": load_everlite, "faster-whisper": load_faster_whisper}[LIBRARY.value]()
    for line in sys.stdin:
        print(json.dumps(transcribe(line.rstrip("\n"))), flush=True)


if __name__ == "__main__":
    app.run(main)
