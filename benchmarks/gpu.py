"""Runs everlite and LiteRT-LM on the GPU, interleaved. --model may be Qwen3-0.6B, or another name in shapes.py."""

import functools
import sys

from absl import app, flags

import everlite
from common import (
    CONTEXT,
    DECODED,
    THREADS,
    exported,
    interleaved,
    measure,
    print_machine,
    print_table,
    source,
    work_folder,
)
from peers import Peers

SOFTWARE = flags.DEFINE_bool("software", False, "Allow a software adapter, to try the script. Its times mean nothing.")
PROMPT = flags.DEFINE_integer("prompt", 1024, "Tokens in the prompt.")
ANSWER = flags.DEFINE_integer("answer", DECODED, "Tokens decoded after it.")

TARGETS = {"Decode": 1.1, "Prefill": 1.0}  # of LiteRT-LM's rate


def our_rate(model: everlite.Model, length: int, decoded: int) -> float:
    stats = measure(model, length, decoded)
    return stats.decode_rate if decoded else stats.prefill_rate


def main(_: list[str]) -> None:
    if not SOFTWARE.value and not everlite.find_gpu():
        sys.exit("this machine has no real GPU that LiteRT can use")
    peers = Peers(work_folder(), source(), THREADS.value)
    file = peers.litertlm()
    rows = []
    with everlite.load(exported(device="gpu"), CONTEXT, threads=THREADS.value, device="gpu") as model:
        measure(model, PROMPT.value, 1)
        for phase, decoded in (("Decode", ANSWER.value), ("Prefill", 0)):
            ours = functools.partial(our_rate, model, PROMPT.value, decoded)
            theirs = functools.partial(peers.litert_lm_rate, PROMPT.value, decoded, file, "gpu")
            us, them = interleaved({"everlite": ours, "LiteRT-LM": theirs}).values()
            rows.append([phase, f"{us:.1f}", f"{them:.1f} ({us / them:.2f}x)", f"{TARGETS[phase]}x"])
        print_table([str(model.adapter), "everlite", "LiteRT-LM", "Target"], rows)
    print_machine()


if __name__ == "__main__":
    app.run(main)
