"""Crosses the two exporters with the two runtimes: litert-torch's file in everlite, and ours in LiteRT-LM."""

import functools
import json
import sys
from pathlib import Path

from absl import app, flags

import everlite
import everlite_export
from common import (
    COMMAND,
    CONTEXT,
    DECODED,
    MODEL,
    THREADS,
    interleaved,
    measure,
    print_machine,
    print_table,
    run,
    work_folder,
)
from peers import Peers

TEXT = flags.DEFINE_string("text", None, "The text to score: H. G. Wells, The Time Machine.", required=True)

_PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, there was", "Water boils at"]


def same_answers(model: everlite.Model, file: Path) -> str:
    import litert_lm

    same = 0
    greedy = litert_lm.SamplerConfig(top_k=1)
    with litert_lm.Engine(str(file), backend=litert_lm.Backend.CPU(thread_count=THREADS.value)) as engine:
        for text in _PROMPTS:
            options = {"apply_prompt_template": False, "sampler_config": greedy, "max_output_tokens": 32}
            with engine.create_session(**options) as session:
                session.run_prefill([text])
                theirs = session.run_decode().texts[0]
            ours = model.generate(text, 32, temperature=0).text
            print(repr(ours), repr(theirs), sep="\n", file=sys.stderr)
            if ours == theirs:
                same += 1
    return f"{same} of {len(_PROMPTS)}"


def long_chat(model: everlite.Model) -> str:
    session = model.session()
    countries = ["France", "Italy", "Spain", "Japan"]
    for turn in range(200):
        question = f"What is the capital of {countries[turn % 4]}?"
        answer = session.generate([{"role": "user", "content": question}], 12, temperature=0).text
    return f"{session.evictions} evictions; last answer: {answer}"


def main(_: list[str]) -> None:
    peers = Peers(work_folder(), MODEL.value, THREADS.value)
    theirs = peers.litertlm()
    ours = work_folder() / "ours.litertlm"
    cost = run(*COMMAND, "export", MODEL.value, "--format=litertlm", f"-c={CONTEXT}", "-o", ours)
    reference = everlite_export.export(MODEL.value, weights="float32")
    rows = [["Our `.litertlm` export", f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB"]]
    for name, file in [("our", ours), ("litert-torch's", theirs)]:
        output = run(*COMMAND, "eval", file, str(TEXT.value), "--reference", reference, "--json").output
        rows.append([f"Mean KL of {name} file", f"{json.loads(output[output.index('{') :])['kl']:.4f}"])
    model = everlite.load(theirs, threads=THREADS.value, rotary=everlite_export.rotary_settings(MODEL.value))
    rows.append(["Their file: greedy answers of 32 tokens that equal LiteRT-LM's", same_answers(model, theirs)])
    rows.append(["Their file: a chat of 200 turns", long_chat(model)])
    rate = peers.litert_lm_rate
    base, in_ours, of_ours = interleaved(
        {
            "theirs": functools.partial(rate, 128, DECODED),
            "in everlite": lambda: measure(model, 128).decode_rate,
            "our file": functools.partial(rate, 128, DECODED, ours),
        }
    ).values()
    prefills = interleaved({str(file.name): functools.partial(rate, 512, 0, file) for file in (theirs, ours)})
    rows.append(["Their file: our decode rate, against LiteRT-LM's", f"{in_ours / base:.2f}x"])
    both = f"{of_ours / base:.2f}x, {prefills[ours.name] / prefills[theirs.name]:.2f}x"
    rows.append(["In LiteRT-LM: our file's decode and prefill rates, against their file's", both])
    print_table(["", "Measured"], rows)
    print_machine()


if __name__ == "__main__":
    app.run(main)
