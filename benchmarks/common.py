"""What the benchmarks share: flags, interleaving, and tables."""

import logging
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

import everlite
import everlite_export
import shapes

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id, or a name in shapes.py.")
WORK = flags.DEFINE_string("work", "~/.cache/everlite-benchmarks", "Where the peers and scratch files are kept.")
ROUNDS = flags.DEFINE_integer("rounds", 5, "Times that each contestant is measured.")
THREADS = flags.DEFINE_integer("threads", 2, "Threads for every contestant.")

for _client in ("httpx", "httpx2"):  # absl would show a line for each request
    logging.getLogger(_client).setLevel(logging.WARNING)

CONTEXT = 2048  # tokens
DECODED = 64  # tokens in a timed answer
COMMAND = [sys.executable, "-m", "everlite_cli"]
GREEDY: everlite.Options = {"temperature": 0, "ignore_stop_tokens": True, "draft": "off"}

Figures = dict[str, float]


@dataclass(frozen=True)
class Run:
    output: str
    seconds: float
    megabytes: float  # peak resident memory


def run(*command: str | Path, stdin: str | Path = os.devnull) -> Run:
    """Runs a command to its end, showing its output only if it fails."""
    start = time.perf_counter()
    with Path(stdin).open("rb") as source:
        process = subprocess.Popen(command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout
    with process.stdout:
        output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{output}\nfailed: {' '.join(map(str, command))}")
    return Run(output, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)


def resident_megabytes(process: int | str = "self", peak: bool = False) -> float:
    """Linux only. 0 for a process that has ended."""
    field = "VmHWM" if peak else "VmRSS"
    size = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    if not size:
        return 0
    return int(size[1]) * 1024 / 1e6


def work_folder() -> Path:
    return Path(WORK.value).expanduser().absolute()


def source() -> str:
    """The hub id, or a folder of random weights. Another process writes that, to keep this one small."""
    if MODEL.value not in shapes.SHAPES:
        return str(MODEL.value)
    folder = work_folder() / MODEL.value
    if not (folder / "config.json").exists():
        run(sys.executable, shapes.__file__, MODEL.value, folder)
    return str(folder)


def exported(weights: str = "int8", **options: Any) -> Path:
    """From EVERLITE_HOME, so `everlite rm` the model after a change to the exporter.

    It adds no option that 97c12b6 lacks, since releases.py calls that commit's exporter through it.
    """
    if MODEL.value in shapes.SHAPES:  # random weights have no quality to calibrate for
        options["calibrate"] = False
    return everlite_export.export(source(), weights=weights, **options)


def prompt(length: int, seed: int = 0) -> list[int]:
    return list(np.random.default_rng(seed).integers(100, 20_000, length).tolist())


def measure(model: everlite.Model, length: int, decoded: int = DECODED) -> everlite.Stats:
    """Greedy, with no drafting. The first token counts as prefill, so one more is asked for.

    A session of its own reuses no earlier request's prefix.
    """
    return model.session().generate(prompt(length), decoded + 1, **GREEDY).stats


def rotated(names: Sequence[str], places: int) -> list[str]:
    first = places % len(names)
    return [*names[first:], *names[:first]]


def interleaved_figures(contestants: Mapping[str, Callable[[], Figures]]) -> dict[str, Figures]:
    """Medians. The machine's speed drifts, so each round measures everyone, starting with someone else."""
    names = list(contestants)
    samples = defaultdict(list)
    for index in range(ROUNDS.value):
        for name in rotated(names, index):
            samples[name].append(contestants[name]())
        latest = (" ".join([name, *(f"{figure:.4g}" for figure in samples[name][-1].values())]) for name in names)
        print(*latest, sep=", ", file=sys.stderr)
    return {
        name: {key: statistics.median(sample[key] for sample in samples[name]) for key in samples[name][0]}
        for name in names
    }


def interleaved(contestants: Mapping[str, Callable[[], float]]) -> Figures:
    """The same, for contestants that each give one figure."""

    def named(contestant: Callable[[], float]) -> Callable[[], Figures]:
        return lambda: {"": contestant()}

    medians = interleaved_figures({name: named(contestant) for name, contestant in contestants.items()})
    return {name: figures[""] for name, figures in medians.items()}


def print_table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")


def print_machine(model: str | None = None) -> None:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in info.splitlines())}
    features = fields.get("flags", fields.get("Features", "")).split()
    vector = [name for name in ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "asimddp", "i8mm") if name in features]
    processor = fields.get("model name", platform.machine())
    print(f"\n{model or MODEL.value}, {THREADS.value} threads, {processor} ({', '.join(vector)}),", end=" ")
    print(f"ai-edge-litert {version('ai-edge-litert')}, medians of {ROUNDS.value} interleaved rounds.")


def ask(worker: subprocess.Popen[str], line: str, failure: str) -> str:
    """A worker answers each line with one line. Exits with `failure` if it has died."""
    assert worker.stdin and worker.stdout
    print(line, file=worker.stdin, flush=True)
    answer = worker.stdout.readline()
    if not answer:
        sys.exit(failure)
    return answer
