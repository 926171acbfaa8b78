"""Measures speed in tokens a second, with greedy sampling: prefill of each prompt length, and decoding after it."""

import statistics
import warnings
from typing import Any

import numpy as np
from absl import flags
from tqdm import tqdm

import everlite
from everlite_cli import models, report

USAGE = "MODEL"


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    prompts = "Prompt lengths, separated by commas."
    flags.DEFINE_list("prompt_tokens", "128,512", prompts, short_name="p", **here)
    flags.DEFINE_integer("max_tokens", 64, "Tokens to decode.", lower_bound=1, short_name="n", **here)
    flags.DEFINE_integer("runs", 3, "Runs, of which the median counts.", lower_bound=1, short_name="r", **here)
    models.define_loading(values, models.FIXED_CONTEXT)
    report.define_json(values)


def _lengths(words: list[str]) -> list[int]:
    lengths = [int(word) for word in words if word.isdecimal() and len(word) < 8]
    if not words or len(lengths) < len(words) or 0 in lengths:
        raise everlite.Error("--prompt-tokens must be lengths from 1 to 9999999, such as 128,512")
    return lengths


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    lengths = _lengths(values.prompt_tokens)
    warnings.simplefilter("ignore", everlite.ContextWarning)
    with models.load(arguments[0], values) as model:
        vocabulary = everlite.describe_bundle(model.path).vocabulary
        random = np.random.default_rng(0)

        def measure(length: int, tokens: int) -> everlite.Stats:
            prompt = random.integers(vocabulary, size=length).tolist()
            result = model.session().generate(prompt, tokens + 1, temperature=0, ignore_stop_tokens=True, draft="off")
            return result.stats

        measure(2, 1)  # brings the weights into memory
        results: dict[int, list[everlite.Stats]] = {length: [] for length in lengths}
        for length in tqdm(list(results) * values.runs, desc="Measuring", leave=False, disable=None):
            results[length].append(measure(length, values.max_tokens))
    rows = [
        {
            "prompt_tokens": length,
            "prefill_rate": round(statistics.median(s.prefill_rate for s in runs), 1),
            "decode_rate": round(statistics.median(s.decode_rate for s in runs), 1),
            "evictions": runs[0].evictions,
            "device": model.adapter or "cpu",
            "threads": model.threads,
            "kernels": model.kernels,
            "products": model.products,
        }
        for length, runs in results.items()
    ]
    report.rows(rows, values.json)
