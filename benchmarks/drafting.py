"""Drafting against plain decoding, prompt by prompt, with greedy sampling."""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from absl import app, flags

import everlite
import everlite_export
from common import CONTEXT, MODEL, THREADS, print_machine, print_table, rotated

DATA = flags.DEFINE_string("data", None, "The folder of public data; see docs/performance.md.", required=True)
DRAFTER = flags.DEFINE_string("drafter", None, "A DFlash drafter for the model.")
SMALLER = flags.DEFINE_string("smaller", None, "A smaller model to draft with.")
SETS = flags.DEFINE_list("sets", "quoting,gsm8k-test,humaneval,instructions-test", "The prompts.")
DRAFTS = flags.DEFINE_list("drafts", None, "The drafts to measure. Default: all that there are.")
PROMPTS = flags.DEFINE_integer("prompts", 16, "Prompts of each set.")
TOKENS = flags.DEFINE_integer("tokens", 128, "Most tokens in an answer.")

_REQUESTS = ["Repeat this passage word for word.", "Correct any spelling mistakes in this passage."]


def prompts(name: str) -> list[str]:
    data = Path(str(DATA.value))
    if name == "quoting":
        passages = [p for p in everlite.read_text(data / "text/time-machine.txt").split("\n") if 450 < len(p) < 700]
        return [f"{_REQUESTS[i % 2]}\n\n{passage}" for i, passage in enumerate(passages)]
    return [json.loads(line)["prompt"] for line in everlite.read_text(data / f"prompts/{name}.jsonl").splitlines()]


def loops(tokens: list[int]) -> bool:
    """Whether its last sixteen tokens came before, too."""
    return any(tokens[at : at + 16] == tokens[-16:] for at in range(len(tokens) - 16))


def cell(pairs: list[tuple[everlite.Stats, everlite.Stats]]) -> str:
    """The ratio of the median rates, and the tokens for each step."""
    plain, drafted = (statistics.median(stats.decode_rate for stats in side) for side in zip(*pairs, strict=True))
    tokens = sum(s.generated_tokens for _, s in pairs)
    accepted = sum(s.accepted for _, s in pairs)
    return f"{drafted / plain:.2f}x, {tokens / (tokens - accepted):.2f}"


def load(name: str, drafter: str | None = None) -> everlite.Model:
    return everlite.load(everlite_export.export(name, drafter=drafter), CONTEXT, threads=THREADS.value)


def chosen_drafts() -> dict[str, str | everlite.Model]:
    drafts: dict[str, str | everlite.Model] = {"ngram": "ngram"}
    if DRAFTER.value:
        drafts["dflash"] = "dflash"
    drafts["auto"] = "auto"
    if SMALLER.value:
        drafts["smaller"] = load(SMALLER.value)
    return {name: drafts[name] for name in DRAFTS.value or drafts}


def main(_: list[str]) -> None:
    model = load(MODEL.value, DRAFTER.value)
    base = load(MODEL.value) if DRAFTER.value else model
    drafts = chosen_drafts()

    def answer(text: str, draft: str) -> everlite.Result:
        messages = [{"role": "user", "content": text}]
        if draft == "off":
            return base.generate(messages, TOKENS.value, temperature=0, draft="off")
        return model.generate(messages, TOKENS.value, temperature=0, draft=drafts[draft])

    rows = []
    for name in SETS.value:
        groups: defaultdict[str, list[dict[str, everlite.Stats]]] = defaultdict(list)
        for index, text in enumerate(prompts(name)[: PROMPTS.value]):
            results = {draft: answer(text, draft) for draft in rotated(["off", *drafts], index)}
            if any(len(result.tokens) < 8 for result in results.values()):  # so short an answer has no rate to speak of
                continue
            label = name
            if any(loops(result.tokens) for result in results.values()):
                label += ", looping"
            groups[label].append({draft: result.stats for draft, result in results.items()})
        for label, group in sorted(groups.items()):
            cells = [cell([(stats["off"], stats[draft]) for stats in group]) for draft in drafts]
            rows.append([label, str(len(group)), *cells])
            print(*rows[-1], file=sys.stderr)
    print_table(["Speed, and tokens a step", "Answers", *drafts], rows)
    print_machine()


if __name__ == "__main__":
    app.run(main)
