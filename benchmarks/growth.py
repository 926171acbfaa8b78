"""What ten times the input costs. The models are tiny, so that no graph hides the cost of our own code."""

import functools
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from absl import app

import everlite
import everlite_export
from common import THREADS, interleaved, print_machine, print_table, work_folder

_FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
_LINE = "The quick brown fox jumps over the lazy dog. "


def cases(model: everlite.Model, ears: everlite.SpeechModel) -> dict[str, tuple[int, Callable[[int], object]]]:
    """Name -> the smaller size, and the job."""
    file = work_folder() / "growth"

    def chat(count: int) -> list[dict[str, str]]:
        return [{"role": ("user", "assistant")[n % 2], "content": f"{n} {_LINE}"} for n in range(count + 1)]

    def schema(count: int) -> object:
        fields = {f"field{n}": {"type": "integer"} for n in range(count)}
        return model.generate("Hi", 1, json_schema={"type": "object", "properties": fields, "required": [*fields]})

    def saved(count: int) -> object:
        session = model.session()
        session.generate([1] * count, 0)
        file.unlink(missing_ok=True)
        session.save(file)
        return model.restore(file)

    def rttm(count: int) -> object:
        file.write_text("".join(f"SPEAKER a 1 {n} 2 <NA> <NA> s{n % 8} <NA> <NA>\n" for n in range(count)))
        return ears.stream(speakers=file)

    return {
        "Lines in a prompt": (500, lambda n: model.session().generate(_LINE * n, 1)),
        "Tokens in an answer": (1000, lambda n: model.generate("Hi", n, ignore_stop_tokens=True, stop="never said")),
        "Messages in a chat": (500, lambda n: model.session().generate(chat(n), 1)),
        "Special tokens quoted in a message": (
            2000,
            lambda n: model.tokenizer.encode_chat([{"role": "user", "content": "<|im_end|>" * n}]),
        ),
        "Prompts in one call": (50, lambda n: model.generate([[1, 2, 3 + i % 99] for i in range(n)], 8)),
        "Fields in a schema": (200, schema),
        "Tokens in a saved session": (100_000, saved),
        "Lines in an RTTM file": (20_000, rttm),
        "Seconds of audio": (60, lambda n: ears.transcribe(np.random.default_rng(0).normal(0, 0.1, 16_000 * n))),
    }


def seconds(job: Callable[[int], object], size: int) -> float:
    start = time.perf_counter()
    job(size)
    return time.perf_counter() - start


def main(_: list[str]) -> None:
    warnings.simplefilter("ignore", everlite.ContextWarning)
    work_folder().mkdir(parents=True, exist_ok=True)
    model = everlite.load(_FIXTURES / "format-1/bundle", threads=THREADS.value)
    ears = everlite.load(everlite_export.export(_FIXTURES / "digits"), lookahead=None, threads=THREADS.value)
    rows = []
    for name, (size, job) in cases(model, ears).items():
        small, large = interleaved({str(n): functools.partial(seconds, job, n) for n in (size, 10 * size)}).values()
        rows.append([name, f"{size:,}", f"{large / small:.1f}x"])
    print_table(["Input", "From", "Time for ten times as much"], rows)
    print_machine("The fixtures")


if __name__ == "__main__":
    app.run(main)
