"""everlite against itself: the cost of evicting, of a large context, and of Python; start-up time; memory."""

import functools
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from types import CodeType, FrameType

from absl import app, flags

import everlite
from common import (
    COMMAND,
    CONTEXT,
    GREEDY,
    THREADS,
    exported,
    interleaved,
    measure,
    print_machine,
    print_table,
    prompt,
    resident_megabytes,
)

TOKENS = flags.DEFINE_integer("tokens", 100_000, "Length of the answer whose memory is watched; 0 skips it.")
LONG_CONTEXT = flags.DEFINE_integer("long_context", 512, "The context of that answer.")

TICK_SECONDS = 0.001  # between the profiler's samples


def eviction_cost(model: everlite.Model) -> float:
    """The rate from one eviction to the next, against that of the last 64 tokens before the context filled."""
    rates: list[float] = []
    session = model.session()
    session.feed(prompt(CONTEXT - 65))
    for count in (64, model.drop):
        stats = session.generate(max_tokens=count + 1, **GREEDY).stats
        assert bool(stats.evictions) == bool(rates)
        rates.append(stats.decode_rate)
    return rates[1] / rates[0]


def python_share(model: everlite.Model, temperature: float, top_p: float) -> float:
    """The part of decoding spent outside LiteRT, by sampling.

    Python handles a signal only when a native call returns, so all of LiteRT's ticks go to the function that calls it.
    That is the function with the most.
    """
    samples: list[tuple[CodeType, float]] = []

    def sample(_: int, frame: FrameType | None) -> None:
        if frame and frame.f_code is not sample.__code__:  # a tick can interrupt the handler itself
            samples.append((frame.f_code, time.perf_counter()))

    stream = model.stream(prompt(128), 129, temperature=temperature, top_p=top_p, ignore_stop_tokens=True, draft="off")
    next(stream)
    signal.signal(signal.SIGALRM, sample)
    start = time.perf_counter()
    signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS, TICK_SECONDS)
    list(stream)
    signal.setitimer(signal.ITIMER_REAL, 0)
    ticks: Counter[CodeType] = Counter()
    for code, moment in samples:
        ticks[code] += int((moment - start) / TICK_SECONDS) - ticks.total()
    return 1 - max(ticks.values()) / ticks.total()


def command(bundle: Path, *options: str) -> subprocess.Popen[bytes]:
    words = [*COMMAND, "run", str(bundle), "What is the capital of France?", "-q"]
    words += ["-t", str(THREADS.value), *options]
    return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)


def first_token_seconds(bundle: Path) -> float:
    start = time.perf_counter()
    with command(bundle, "-n", "4") as process:
        assert process.stdout and process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def memory(bundle: Path, context: int, tokens: int, *sampling: str) -> str:
    """Resident megabytes a tenth of the way through a long answer, at its end, and at the peak. Linux only."""
    options = [f"-n={tokens}", f"-c={context}", "--ignore-stop-tokens", *sampling]
    samples = []
    with command(bundle, *options) as process:
        assert process.stdout
        while process.stdout.read(256):
            sizes = resident_megabytes(process.pid, peak=True), resident_megabytes(process.pid)
            if all(sizes):
                samples.append(sizes)
    return f"{samples[len(samples) // 10][1]:.0f}, {samples[-2][1]:.0f}, {max(peak for peak, _ in samples):.0f}"


def main(_: list[str]) -> None:
    bundle = exported()
    models = {context: everlite.load(bundle, context, threads=THREADS.value) for context in (512, CONTEXT, 8192)}
    short = interleaved(
        {str(c): functools.partial(lambda c: measure(models[c], 64).decode_rate, c) for c in (512, 8192)}
    )
    shares = interleaved(
        {
            "greedy": functools.partial(python_share, models[CONTEXT], 0, 1),
            "top-p": functools.partial(python_share, models[CONTEXT], 1, 0.95),
        }
    )
    start = interleaved({"start": functools.partial(first_token_seconds, bundle)})["start"]
    evicting = interleaved({"evicting": functools.partial(eviction_cost, models[CONTEXT])})["evicting"]
    rows = [
        ["Decode rate while evicting, against a nearly full cache", f"{evicting:.2f}x"],
        ["Decode rate of a short chat with `-c 8192`, against `-c 512`", f"{short['8192'] / short['512']:.2f}x"],
        ["Python's share of a decode step: greedy, top-p", f"{shares['greedy']:.1%}, {shares['top-p']:.1%}"],
        ["From starting `everlite run` to its first token", f"{start:.2f} s"],
    ]
    runs = [(CONTEXT, 2 * CONTEXT, ["--temp=0.8", "--top-p=0.95", "--seed=0"]), (LONG_CONTEXT.value, TOKENS.value, [])]
    for context, tokens, sampling in runs:
        if tokens and sys.platform == "linux":
            label = f"Resident MB over {tokens:,} tokens with `-c {context}`: after a tenth, at the end, at the peak"
            rows.append([label, memory(bundle, context, tokens, *sampling)])
    print_table(["", "Measured"], rows)
    print_machine()


if __name__ == "__main__":
    app.run(main)
