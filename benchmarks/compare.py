"""Sets up LiteRT-LM and llama.cpp, runs them and everlite interleaved, and prints the table in docs/performance.md."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from absl import app, flags

import everlite
from bandwidth import sweeps_per_second
from common import (
    COMMAND,
    CONTEXT,
    DECODED,
    GREEDY,
    THREADS,
    exported,
    interleaved,
    measure,
    print_machine,
    print_table,
    prompt,
    run,
    source,
    work_folder,
)
from everlite.format import manifest
from everlite.format.kinds import read_manifest
from peers import Peers

LITERT_LM = flags.DEFINE_bool("litert_lm", True, "Also compare with LiteRT-LM and its exporter, which takes minutes.")
WEIGHTS = flags.DEFINE_list("weights", "int8,int4", "Our types to measure.")

LONG_CONTEXT = 8192  # tokens
THEIR_TYPES = {"int8": "Q8_0", "int4": "Q4_K_M"}
# llama.cpp's default is flash attention, which is the slower at some lengths.
THEIR_SETTINGS = {"llama.cpp": "on", "With `-fa off`": "off"}


class Case(NamedTuple):
    label: str
    length: int  # tokens in the prompt
    decoded: int  # tokens after it


CASES = {
    "decode-128": Case("Decode after 128 tokens", 128, DECODED),
    "decode-1920": Case("Decode after 1,920 tokens", 1920, DECODED),
    "decode-7000": Case("Decode after 7,000 tokens", 7000, DECODED),
    "prefill-512": Case("Prefill of 512 tokens", 512, 0),
    "prefill": Case("Prefill of 1,920 tokens", 1920, 0),
}
CHOSEN = flags.DEFINE_list("cases", list(CASES), "The cases to measure.")


def ours(model: everlite.Model, case: Case) -> Callable[[], float]:
    if not case.decoded:
        return lambda: measure(model, case.length, 0).prefill_rate
    session = model.session()
    session.feed(prompt(case.length))
    return lambda: session.fork().generate(max_tokens=case.decoded + 1, **GREEDY).stats.decode_rate


def bytes_of_a_step(model: everlite.Model, length: int) -> int:
    """The weights, which are all read when the head is tied, and the KV cache of that many tokens."""
    described = read_manifest(model.path)
    assert isinstance(described, manifest.Manifest)
    cache = sum(spec.slot_bytes * min(length, spec.window or length) for spec in described.states)
    return described.resident_bytes + cache


def compare_speed(peers: Peers, weights: str) -> None:
    bundle = exported(weights)
    kind = THEIR_TYPES[weights]
    peers.gguf(kind)
    heading = ["everlite", *THEIR_SETTINGS, "LiteRT-LM", "Bandwidth bound"]
    rows = []
    with everlite.load(bundle, LONG_CONTEXT, threads=THREADS.value) as model:
        measure(model, 2, 1)
        for case in map(CASES.__getitem__, CHOSEN.value):
            contestants = {"everlite": ours(model, case)}
            for label, setting in THEIR_SETTINGS.items():
                contestants[label] = functools.partial(peers.llama_cpp_rate, kind, case.length, case.decoded, setting)
            if LITERT_LM.value and weights == "int8" and case.length < CONTEXT:
                contestants["LiteRT-LM"] = functools.partial(peers.litert_lm_rate, case.length, case.decoded)
            if case.decoded:  # prefill is bound by arithmetic
                size = bytes_of_a_step(model, case.length)
                contestants["Bandwidth bound"] = functools.partial(sweeps_per_second, size, THREADS.value, 8)
            rates = interleaved(contestants)
            us = rates.pop("everlite")
            cells = {name: f"{rate:.1f} ({us / rate:.2f}x)" for name, rate in rates.items()}
            rows.append([case.label, f"{us:.1f}", *(cells.get(name, "") for name in heading[1:])])
        print_table([f"{weights} ({model.kernels}, products: {model.products}) and {kind}", *heading], rows)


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
    peers = Peers(work_folder(), source(), THREADS.value)
    if LITERT_LM.value:  # first, because a child's peak memory starts from that of this process
        compare_exports(peers)
        peers.litert_lm_rate(16, 1)  # installs it
    for weights in WEIGHTS.value:
        compare_speed(peers, weights)
    print_machine()


if __name__ == "__main__":
    app.run(main)
