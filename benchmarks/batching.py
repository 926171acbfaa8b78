"""Eight conversations at once, against one at a time and against llama.cpp's `llama-batched-bench`."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

from absl import app

import everlite
from common import (
    CONTEXT,
    DECODED,
    GREEDY,
    MODEL,
    THREADS,
    exported,
    interleaved,
    measure,
    print_machine,
    print_table,
    prompt,
    work_folder,
)
from peers import Peers

COUNT = 8  # conversations
SHORT = 64  # tokens in a prompt
LONG = 1000  # tokens in a prompt
STAGGER_SECONDS = 0.5


def together(model: everlite.Model, length: int = SHORT) -> float:
    """The total decode rate. As in the peer's tool, the prompts are read first."""
    sessions = [model.session() for _ in range(COUNT)]
    for seed, session in enumerate(sessions):
        session.feed(prompt(length, seed))
    start = time.perf_counter()
    streams = [session.stream(max_tokens=DECODED, **GREEDY) for session in sessions]
    return COUNT * len(list(zip(*streams, strict=True))) / (time.perf_counter() - start)


def long_prompts(model: everlite.Model, at_once: bool) -> float:
    """Seconds until all eight are answered."""

    def answer(index: int) -> None:
        if at_once:
            time.sleep(index * STAGGER_SECONDS)
        model.session().generate(prompt(LONG, index), DECODED, **GREEDY)

    start = time.perf_counter()
    with ThreadPoolExecutor(COUNT if at_once else 1) as pool:
        list(pool.map(answer, range(COUNT)))
    return time.perf_counter() - start


def main(_: list[str]) -> None:
    peers = Peers(work_folder(), MODEL.value, THREADS.value)
    peers.gguf("Q8_0")
    model = everlite.load(exported(), CONTEXT, threads=THREADS.value)
    measure(model, 2, 1)

    def peer_rate(setting: str) -> float:
        return COUNT * DECODED / peers.llama_cpp_batch(COUNT, SHORT, DECODED, setting)[1]

    def peer_seconds(setting: str) -> float:
        return sum(peers.llama_cpp_batch(COUNT, LONG, DECODED, setting))

    settings = {"llama.cpp Q8_0": "auto", "the same, `-fa off`": "off"}
    rates = {"at once": lambda: together(model), "in turn": lambda: measure(model, SHORT).decode_rate}
    us, *others = interleaved(rates | {n: functools.partial(peer_rate, s) for n, s in settings.items()}).values()
    rows = [
        [f"{SHORT}-token prompts: decoded tokens a second", f"{us:.0f}", *(f"{r:.0f} ({us / r:.2f}x)" for r in others)]
    ]
    times = {
        "at once": functools.partial(long_prompts, model, True),
        "in turn": functools.partial(long_prompts, model, False),
    }
    contestants = times | {name: functools.partial(peer_seconds, setting) for name, setting in settings.items()}
    us, *others = interleaved(contestants, most_rounds=3).values()
    rows.append(
        [f"{LONG:,}-token prompts: seconds for all", f"{us:.1f}", *(f"{t:.1f} ({t / us:.2f}x)" for t in others)]
    )
    print_table([f"Eight answers of {DECODED} tokens", "everlite, at once", "everlite, in turn", *settings], rows)
    print_machine()


if __name__ == "__main__":
    app.run(main)
