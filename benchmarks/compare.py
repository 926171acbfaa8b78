"""Sets up LiteRT-LM and llama.cpp, runs them and everlite interleaved, and prints the table in docs/performance.md."""

import functools
import sys

from absl import app, flags

import everlite
import everlite_export
from common import CONTEXT, DECODED, MODEL, THREADS, interleaved, measure, print_machine, print_table, run, work_folder
from peers import Peers

EXPORTS = flags.DEFINE_bool("exports", True, "Also compare the exporters, which takes a few minutes.")

# Name -> tokens in the prompt, and tokens decoded after it.
CASES = {
    "Decode after 128 tokens": (128, DECODED),
    "Decode after 1,920 tokens": (1920, DECODED),
    "Prefill of 512 tokens": (512, 0),
}


def ours(model: everlite.Model, length: int, decoded: int) -> float:
    stats = measure(model, length, decoded)
    return stats.decode_rate if decoded else stats.prefill_rate


def compare_speed(peers: Peers) -> None:
    bundle = everlite_export.export(MODEL.value, work_folder() / f"{peers.name}-int8")
    model = everlite.load(bundle, CONTEXT, threads=THREADS.value)
    measure(model, 2, 1)
    rows = []
    for name, case in CASES.items():
        rates = interleaved(
            {
                "everlite": functools.partial(ours, model, *case),
                "LiteRT-LM": functools.partial(peers.litert_lm_rate, *case),
                "default": functools.partial(peers.llama_cpp_rate, "Q8_0", *case),
                "plain": functools.partial(peers.llama_cpp_rate, "Q8_0", *case, flash_attention="off"),
            }
        )
        us = rates.pop("everlite")
        rows.append([name, f"{us:.0f}", *(f"{rate:.0f} ({us / rate:.2f}x)" for rate in rates.values())])
    print_table(["Tokens a second", "everlite int8", "LiteRT-LM int8", "llama.cpp Q8_0", "the same, `-fa off`"], rows)


def compare_exports(peers: Peers) -> None:
    command = [sys.executable, "-m", "everlite_cli", "export", str(peers.checkpoint), f"-o={work_folder()}/timed"]
    before, theirs, *after = run(*command), peers.export_litertlm(), run(*command), run(*command)
    us = sorted([before, *after], key=lambda cost: cost.seconds)[1]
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
    compare_speed(peers)
    print_machine()


if __name__ == "__main__":
    app.run(main)
