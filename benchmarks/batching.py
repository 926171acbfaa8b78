"""Eight conversations at once, against one at a time and against llama.cpp's `llama-batched-bench`."""

import functools
import statistics
import time
from collections.abc import Callable

from absl import app, flags

import everlite
from common import (
    CONTEXT,
    DECODED,
    GREEDY,
    THREADS,
    Figures,
    exported,
    interleaved_figures,
    measure,
    print_machine,
    print_table,
    prompt,
    source,
    work_folder,
)
from peers import Peers

COUNT = 8  # conversations
SHORT = 64  # tokens in a prompt
LONG = 1000  # tokens in a prompt
LENGTHS = flags.DEFINE_list("lengths", f"{SHORT},{LONG}", "Tokens in each prompt.")


def together(model: everlite.Model, length: int = SHORT) -> float:
    """The total decode rate. As in the peer's tool, the prompts are read first."""
    sessions = [model.session() for _ in range(COUNT)]
    for seed, session in enumerate(sessions):
        session.feed(prompt(length, seed))
    start = time.perf_counter()
    streams = [session.stream(max_tokens=DECODED, **GREEDY) for session in sessions]
    return COUNT * len(list(zip(*streams, strict=True))) / (time.perf_counter() - start)


def our_figures(model: everlite.Model, length: int, at_once: bool) -> Figures:
    """The total decode rate, and the seconds until all eight are answered."""
    start = time.perf_counter()
    if at_once:
        rate = together(model, length)
    else:
        rate = statistics.harmonic_mean([measure(model, length).decode_rate for _ in range(COUNT)])
    return {"rate": rate, "seconds": time.perf_counter() - start}


def main(_: list[str]) -> None:
    peers = Peers(work_folder(), source(), THREADS.value)
    peers.gguf("Q8_0")
    model = everlite.load(exported(), CONTEXT, threads=THREADS.value)
    measure(model, 2, 1)

    def peer_figures(length: int, setting: str) -> Figures:
        prefill, decode = peers.llama_cpp_batch(COUNT, length, DECODED, setting)
        return {"rate": COUNT * DECODED / decode, "seconds": prefill + decode}

    settings = {"llama.cpp Q8_0": "on", "the same, `-fa off`": "off"}
    rows = []
    for length in map(int, LENGTHS.value):
        contestants: dict[str, Callable[[], Figures]] = {
            "at once": functools.partial(our_figures, model, length, at_once=True),
            "in turn": functools.partial(our_figures, model, length, at_once=False),
        }
        contestants |= {name: functools.partial(peer_figures, length, setting) for name, setting in settings.items()}
        us, *others = interleaved_figures(contestants).values()
        rates = [f"{other['rate']:.0f} ({us['rate'] / other['rate']:.2f}x)" for other in others]
        times = [f"{other['seconds']:.1f} ({other['seconds'] / us['seconds']:.2f}x)" for other in others]
        rows.append([f"Prompts of {length:,}: decoded tokens a second", f"{us['rate']:.0f}", *rates])
        rows.append([f"Prompts of {length:,}: seconds for all", f"{us['seconds']:.1f}", *times])
    print_table([f"Eight answers of {DECODED} tokens", "everlite, at once", "everlite, in turn", *settings], rows)
    print_machine()


if __name__ == "__main__":
    app.run(main)
