"""Sets up LiteRT-LM and llama.cpp, runs them and everlite interleaved, and prints the table in docs/performance.md."""

import functools
import json

from absl import app, flags

import everlite
from bandwidth import sweeps_per_second
from common import (
    COMMAND,
    CONTEXT,
    DECODED,
    MODEL,
    THREADS,
    exported,
    interleaved,
    measure,
    print_machine,
    print_table,
    run,
    work_folder,
)
from peers import Peers

EXPORTS = flags.DEFINE_bool("exports", True, "Also compare the exporters, which takes a few minutes.")
WEIGHTS = flags.DEFINE_list("weights", "int8,int4", "Our types to measure.")

# Name -> tokens in the prompt, and tokens decoded after it.
CASES = {
    "Decode after 128 tokens": (128, DECODED),
    "Decode after 1,920 tokens": (1920, DECODED),
    "Prefill of 512 tokens": (512, 0),
}


def ours(model: everlite.Model, length: int, decoded: int) -> float:
    stats = measure(model, length, decoded)
    return stats.decode_rate if decoded else stats.prefill_rate


def bytes_of_a_step(model: everlite.Model, length: int) -> int:
    """The weights, which are all read when the head is tied, and an int8 cache of that many tokens."""
    cache = json.loads((model.path / "manifest.json").read_text())["cache"]
    token = 2 * len(cache["layers"]) * cache["heads"] * (cache["head_size"] + 4)
    return int((model.path / "model.tflite").stat().st_size + length * token)


def compare_speed(peers: Peers, weights: str) -> None:
    model = everlite.load(exported(weights), CONTEXT, threads=THREADS.value)
    measure(model, 2, 1)
    kind = {"int8": "Q8_0", "int4": "Q4_0"}[weights]
    rows = []
    for name, (length, decoded) in CASES.items():
        contestants = {f"everlite {weights}": functools.partial(ours, model, length, decoded)}
        if weights == "int8":
            contestants["LiteRT-LM int8"] = functools.partial(peers.litert_lm_rate, length, decoded)
        # Its default is flash attention, which is the slower at some lengths.
        for label, setting in [(f"llama.cpp {kind}", "auto"), ("the same, `-fa off`", "off")]:
            contestants[label] = functools.partial(peers.llama_cpp_rate, kind, length, decoded, setting)
        size = bytes_of_a_step(model, length)
        contestants["Bandwidth bound"] = functools.partial(sweeps_per_second, size, THREADS.value)
        if weights == "int8" or length <= 512:
            us, *others = interleaved(contestants).values()
            rows.append([name, f"{us:.0f}", *(f"{rate:.0f} ({us / rate:.2f}x)" for rate in others)])
            if not decoded:
                rows[-1][-1] = ""  # prefill is bound by arithmetic
    print_table(["Tokens a second", *contestants], rows)


def compare_exports(peers: Peers) -> None:
    command = [*COMMAND, "export", str(peers.checkpoint), f"-o={work_folder()}/timed"]
    costs = [run(*command)]
    theirs = peers.export_litertlm()
    costs += [run(*command) for _ in range(2)]
    us = sorted(costs, key=lambda cost: cost.seconds)[1]
    rows = [
        ["Seconds", f"{us.seconds:.1f}", f"{theirs.seconds:.0f} ({theirs.seconds / us.seconds:.0f}x)"],
        ["Peak memory, MB", f"{us.megabytes:.0f}", f"{theirs.megabytes:.0f} ({theirs.megabytes / us.megabytes:.0f}x)"],
    ]
    print_table(["Export to int8", "everlite", "litert-torch"], rows)


def main(_: list[str]) -> None:
    peers = Peers(work_folder(), MODEL.value, THREADS.value)
    peers.set_up()
    if EXPORTS.value:  # first, because a child's peak memory starts from that of this process
        compare_exports(peers)
    for weights in WEIGHTS.value:
        compare_speed(peers, weights)
    print_machine()


if __name__ == "__main__":
    app.run(main)
