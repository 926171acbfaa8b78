"""This tree against another commit, through the public API: python benchmarks/releases.py [--commit REVISION]

Each side has a process, an export and an EVERLITE_HOME of its own, and they take turns. This file is also the program
of those processes, so what it does there must use only what the other commit has.

This tree has its kernels only once `pip install -e .` has built them in it. Without them it runs built-in operators.
"""

import functools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from absl import app, flags

import everlite
import everlite_export
from batching import LONG, together
from common import (
    CONTEXT,
    DECODED,
    GREEDY,
    MODEL,
    THREADS,
    ask,
    exported,
    interleaved,
    measure,
    print_machine,
    print_table,
    prompt,
    run,
    work_folder,
)

ROOT = Path(__file__).resolve().parents[1]
LONG_CONTEXT = 8192  # tokens
SHORT_CONTEXT = 256  # tokens; it then evicts at every sixteenth
SAMPLED: everlite.Options = {"temperature": 0.8, "top_p": 0.95, "seed": 0, "ignore_stop_tokens": True, "draft": "off"}
AUDIO_SECONDS = 60
AUDIO_RATE = 16_000  # samples a second
PUSH_SAMPLES = 1280  # 80 ms


@functools.cache
def text_model(context: int) -> everlite.Model:
    return everlite.load(exported(), context, threads=THREADS.value)


@functools.cache
def speech_model() -> everlite.SpeechModel:
    bundle = everlite_export.export(ROOT / "tests/fixtures/digits")
    return everlite.load(bundle, lookahead=None, threads=THREADS.value)


@functools.cache
def session_after(length: int, context: int) -> everlite.Session:
    """The prompt is read once, for all the rounds."""
    session = text_model(context).session()
    session.feed(prompt(length))
    return session


def decode(length: int, context: int = CONTEXT, options: everlite.Options = GREEDY) -> float:
    """The first token counts as prefill, so the copy of the cache is not timed."""
    stats = session_after(length, context).fork().generate(max_tokens=DECODED + 1, **options).stats
    assert stats.generated_tokens == DECODED + 1
    assert bool(stats.evictions) == (length + DECODED > context)
    return stats.decode_rate


def live_speech() -> float:
    samples = np.random.default_rng(0).normal(0, 0.1, AUDIO_SECONDS * AUDIO_RATE).astype(np.float32)
    stream = speech_model().stream()
    start = time.perf_counter()
    for at in range(0, len(samples), PUSH_SAMPLES):
        stream.push(samples[at : at + PUSH_SAMPLES])
    stream.finish()
    return AUDIO_SECONDS / (time.perf_counter() - start)


# Name -> its label, and what measures its rate.
CASES: dict[str, tuple[str, Callable[[], float]]] = {
    "decode-128": ("Decode after 128 tokens", lambda: decode(128)),
    "decode-1920": ("Decode after 1,920 tokens", lambda: decode(1920)),
    "decode-7000": ("Decode after 7,000 tokens", lambda: decode(7000, LONG_CONTEXT)),
    "prefill": ("Prefill of 1,920 tokens", lambda: measure(text_model(CONTEXT), 1920, 0).prefill_rate),
    "batch": ("Decode of eight at once, after 1,000 each", lambda: together(text_model(CONTEXT), LONG)),
    "sampled": ("Sampled decoding, with top-p", lambda: decode(128, options=SAMPLED)),
    "evicting": ("Decode across evictions", lambda: decode(SHORT_CONTEXT, SHORT_CONTEXT)),
    "speech": ("Live speech, in seconds of audio", live_speech),
}

COMMIT = flags.DEFINE_string("commit", "97c12b6", "The git revision to compare with.")
CHOSEN = flags.DEFINE_list("cases", list(CASES), "The cases to measure.")
WORKER = flags.DEFINE_string("worker", None, "For this script's own use: the checkout whose code it should be running.")
flags.register_validator(CHOSEN, lambda names: set(names or []) <= CASES.keys(), f"choose from {', '.join(CASES)}")


def work(checkout: Path) -> None:
    """Measures each case that standard input names."""
    for package in (everlite, everlite_export):
        if not Path(str(package.__file__)).is_relative_to(checkout):
            sys.exit(f"{package.__name__} came from {package.__file__}, and not from {checkout}")
    warnings.simplefilter("ignore", everlite.ContextWarning)
    for line in sys.stdin:
        _, rate = CASES[line.strip()]
        print(rate(), flush=True)


@contextmanager
def worker(checkout: Path) -> Iterator[Callable[[str], float]]:
    """Gives a function that measures a case with the code of `checkout`. A new home means a new export."""
    options = [f"--worker={checkout}", f"--model={MODEL.value}", f"--threads={THREADS.value}"]
    command = [sys.executable, __file__, f"--work={work_folder()}", *options]
    packages = os.pathsep.join(str(checkout / name) for name in ("runtime", "export"))
    with tempfile.TemporaryDirectory(dir=work_folder()) as home:
        environment = os.environ | {"EVERLITE_HOME": home, "PYTHONPATH": packages}
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        ) as process:

            def rate(case: str) -> float:
                answer = ask(process, case, f"{case} failed with the code of {checkout}")
                return float(answer)

            yield rate


def compare(checkout: Path) -> None:
    rows = []
    with worker(checkout) as other, worker(ROOT) as tree:
        for case in CHOSEN.value:
            label, _ = CASES[case]
            print(label, file=sys.stderr)
            contestants = {COMMIT.value: functools.partial(other, case), "this tree": functools.partial(tree, case)}
            for rate in contestants.values():
                rate()  # exports, loads and warms up
            before, now = interleaved(contestants).values()
            rows.append([label, f"{before:.1f}", f"{now:.1f}", f"{now / before:.3f}x"])
    print_table(["Tokens a second", COMMIT.value, "This tree", "Ratio"], rows)
    print_machine()


def main(_: list[str]) -> None:
    if WORKER.value:
        work(Path(WORKER.value))
        return
    work_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        checkout = Path(folder).resolve()
        archive = checkout / "commit.tar"
        run("git", "-C", ROOT, "archive", f"--output={archive}", COMMIT.value, "runtime", "export")
        run("tar", "-xf", archive, "-C", checkout)
        compare(checkout)


if __name__ == "__main__":
    app.run(main)
