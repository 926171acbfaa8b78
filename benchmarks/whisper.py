"""Whisper in int8, against faster-whisper and whisper.cpp: time, peak memory and word error rate.

All decode English greedily, with no fallback, and no window is prompted with the text of the one before. Each setting
has a process of its own, which has loaded its model and transcribed a clip before it is timed from a WAV file to text.
Build whisper.cpp for the processor: a packaged build may use none of its wider instructions.
"""

import functools
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import urllib3
from absl import app, flags

from common import (
    MODEL,
    THREADS,
    Figures,
    ask,
    exported,
    interleaved_figures,
    print_machine,
    print_table,
    resident_megabytes,
    work_folder,
)

OURS = "everlite"
# Flags of whisper_worker.py.
FASTER_WHISPER = {
    "faster-whisper": [],
    "faster-whisper-vad": ["--vad"],
    "faster-whisper-batched": ["--batched"],
    "faster-whisper-batched-vad": ["--batched", "--vad"],
}
# Flags of whisper-server.
WHISPER_CPP = {
    "whisper.cpp": ["--no-flash-attn", "--no-timestamps"],
    "whisper.cpp-timestamps": ["--no-flash-attn"],
    "whisper.cpp-flash": ["--flash-attn", "--no-timestamps"],
    "whisper.cpp-flash-timestamps": ["--flash-attn"],
}
SETTINGS = [OURS, *FASTER_WHISPER, *WHISPER_CPP]

DATA = flags.DEFINE_string("data", None, "A folder with LibriSpeech's clips as NAME.wav and NAME.txt.", required=True)
ONLY = flags.DEFINE_list("only", SETTINGS, "The settings to run.")
CASES = flags.DEFINE_multi_enum("case", ["short", "long"], ["short", "long"], "The recordings to transcribe.")
CT2_MODEL = flags.DEFINE_string("faster_whisper_model", None, "The model's folder, converted for CTranslate2.")
SERVER = flags.DEFINE_string("whisper_cpp_server", None, "whisper.cpp's program `whisper-server`.")
GGML_MODEL = flags.DEFINE_string("whisper_cpp_model", None, "The model's file for whisper.cpp, in Q8_0.")
flags.register_validator(ONLY, lambda names: names and set(names) <= set(SETTINGS), f"Choose from {SETTINGS}.")
flags.set_default(MODEL, "openai/whisper-base")

RATE = 16_000  # Hz
LONG = 120 * RATE  # samples, at most; a little more would cost whoever cuts fixed windows a nearly empty one
PAUSE = RATE // 2  # samples
SETTLE = 0.25  # seconds for the last contender's threads to stop spinning


@dataclass(frozen=True)
class Recording:
    path: Path
    text: str
    samples: int


@dataclass(frozen=True)
class Contender:
    pid: int
    transcribe: Callable[[Path], str]


def read_clips(folder: Path) -> list[Recording]:
    clips = []
    for path in sorted(folder.rglob("*.wav")):
        info = soundfile.info(path)
        if info.samplerate != RATE or info.channels != 1:
            sys.exit(f"{path} is not mono at {RATE} Hz")
        clips.append(Recording(path, path.with_suffix(".txt").read_text(), info.frames))
    if not clips:
        sys.exit(f"{folder} has no WAV files")
    return clips


def join(clips: Sequence[Recording], path: Path) -> Recording:
    """The clips in turn, and again if they run out, with a pause after each."""
    pieces = []
    texts = []
    samples = 0
    for clip in itertools.cycle(clips):
        if samples + clip.samples + PAUSE > LONG:
            break
        sound, _ = soundfile.read(clip.path, dtype="int16")
        pieces.append(np.pad(sound, (0, PAUSE)))
        texts.append(clip.text)
        samples += clip.samples + PAUSE
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(pieces), RATE)
    return Recording(path, " ".join(texts), samples)


@contextmanager
def started(command: Sequence[str], stderr: int | None = None) -> Iterator[subprocess.Popen[str]]:
    environment = os.environ | {"OMP_NUM_THREADS": str(THREADS.value)}  # NumPy would take every core
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def worker(library: str, model: str | Path, options: Sequence[str]) -> Iterator[Contender]:
    command = [sys.executable, str(Path(__file__).with_name("whisper_worker.py")), f"--library={library}"]
    with started([*command, f"--model={model}", f"--threads={THREADS.value}", *options]) as process:

        def transcribe(path: Path) -> str:
            answer = ask(process, str(path), f"{library} failed on {path}")
            return str(json.loads(answer))

        yield Contender(process.pid, transcribe)


def is_listening(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def whisper_server(options: Sequence[str]) -> Iterator[Contender]:
    """Unlike whisper-cli, the server keeps its buffers between recordings, as the other contenders do."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [SERVER.value, "--model", GGML_MODEL.value, "--threads", str(THREADS.value), "--port", str(port)]
    command += ["--no-gpu", "--language", "en", "--beam-size", "1", "--best-of", "1", "--max-context", "0"]

    def transcribe(path: Path) -> str:
        # The server accepts --no-fallback but does not apply it.
        fields: dict[str, str | tuple[str, bytes]] = {"temperature_inc": "0", "token_timestamps": "false"}
        fields["file"] = (path.name, path.read_bytes())
        url = f"http://127.0.0.1:{port}/inference"
        return str(urllib3.request("POST", url, fields=fields, retries=False, timeout=600).json()["text"])

    with started([*command, *options], subprocess.DEVNULL) as process:
        while not is_listening(port):
            if process.poll() is not None:
                sys.exit(f"failed: {' '.join(command)}")
            time.sleep(0.1)
        yield Contender(process.pid, transcribe)


def start(name: str, stack: ExitStack) -> Contender:
    if name in WHISPER_CPP:
        return stack.enter_context(whisper_server(WHISPER_CPP[name]))
    if name in FASTER_WHISPER:
        return stack.enter_context(worker("faster-whisper", CT2_MODEL.value, FASTER_WHISPER[name]))
    return stack.enter_context(worker(OURS, exported(), []))


def normalised(text: str) -> str:
    """LibriSpeech has no case, and no punctuation but the apostrophe."""
    return " ".join(re.findall(r"\w+(?:'\w+)*", text.lower()))


def measure(contender: Contender, recording: Recording) -> Figures:
    time.sleep(SETTLE)
    begin = time.perf_counter()
    text = contender.transcribe(recording.path)
    seconds = time.perf_counter() - begin
    return {"seconds": seconds, "errors": jiwer.wer(normalised(recording.text), normalised(text))}


def compare(recording: Recording, warm_up: Recording) -> dict[str, Figures]:
    """In new processes, so that the peak memory is this recording's."""
    with ExitStack() as stack:
        contenders = {}
        for name in ONLY.value:
            contenders[name] = start(name, stack)
            contenders[name].transcribe(warm_up.path)
        rounds = {name: functools.partial(measure, contender, recording) for name, contender in contenders.items()}
        results = interleaved_figures(rounds)
        for name, contender in contenders.items():
            results[name]["megabytes"] = resident_megabytes(contender.pid, peak=True)
    return results


def report(recording: Recording, results: dict[str, Figures]) -> None:
    seconds = {name: figures["seconds"] for name, figures in results.items()}
    rows = [
        [name, f"{figures['seconds']:.2f}", f"{figures['megabytes']:.0f}", f"{figures['errors']:.1%}"]
        for name, figures in results.items()
    ]
    title = f"{recording.samples / RATE:.0f} s, {len(recording.text.split())} words"
    print_table([title, "Seconds", "Peak MB", "Word error rate"], rows)
    print()
    for settings in (FASTER_WHISPER, WHISPER_CPP):
        measured = [name for name in settings if name in seconds]
        if not measured:
            continue
        best = min(measured, key=seconds.__getitem__)
        line = f"Fastest of {len(measured)}: {best}."
        if OURS in seconds:
            line += f" everlite is {seconds[best] / seconds[OURS]:.2f}x as fast."
        print(line)


def main(_: list[str]) -> None:
    for settings, paths in ((FASTER_WHISPER, [CT2_MODEL]), (WHISPER_CPP, [SERVER, GGML_MODEL])):
        missing = [f"--{path.name}" for path in paths if not path.value or not Path(path.value).exists()]
        if missing and settings.keys() & ONLY.value:
            sys.exit(f"give an existing path as {' and '.join(missing)}, or leave that peer out with --only")
    clips = read_clips(Path(DATA.value))
    short = max(clips, key=lambda clip: clip.samples)  # the most words to score
    recordings = {"short": short, "long": join(clips, work_folder() / "librispeech-joined.wav")}
    for case in CASES.value:
        report(recordings[case], compare(recordings[case], short))
    print_machine()


if __name__ == "__main__":
    app.run(main)
