"""Measures MODEL's perplexity on a text, and with --reference its KL divergence from another model.

By default the first pieces of the text are each read from an empty cache, and the second half of each is scored, as
llama.cpp does. With --stream the text is one stream, evicting as it goes, and every token is scored.
"""

import sys
from contextlib import ExitStack
from typing import Any

from absl import flags
from tqdm import tqdm

import everlite
from everlite_cli import models, report, scoring

USAGE = "MODEL [FILE]"

_DEFAULT_PIECES = 8


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("reference", None, "The model to compare with, such as MODEL:float32.", **here)
    flags.DEFINE_bool("stream", False, "Read the text as one stream.", **here)
    flags.DEFINE_integer("piece", 512, "Tokens in a piece.", lower_bound=4, **here)
    most = f"Most tokens to read. Default: {_DEFAULT_PIECES} pieces, or with --stream the whole text."
    flags.DEFINE_integer("max_tokens", None, most, lower_bound=2, short_name="n", **here)
    models.define_loading(values)
    report.define_json(values)


def _pieces(model: everlite.Model, text: str, values: flags.FlagValues) -> list[list[int]]:
    ids = model.tokenizer.encode(text)[
        : values.max_tokens or (None if values.stream else _DEFAULT_PIECES * values.piece)
    ]
    size = max(len(ids), 2) if values.stream else values.piece
    if len(ids) < size:
        remedy = "give a longer one" if values.stream else "give more, lower --piece, or use --stream"
        raise everlite.Error(f"the text has {len(ids)} tokens, and at least {size} are needed; {remedy}")
    # A model that expects BOS gets it in place of the first token of every piece.
    bos = ids[:1] if ids[:1] == model.tokenizer.encode("")[:1] else []
    return [bos + ids[at + len(bos) : at + size] for at in range(0, len(ids) - size + 1, size)]


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    name, *files = arguments
    if not files and sys.stdin.isatty():
        raise everlite.Error("there is no text to score; name a file, or pipe one in")
    text = everlite.read_text(files[0] if files and files != ["-"] else sys.stdin.buffer)
    with ExitStack() as stack:
        loaded = [stack.enter_context(models.load(model, values)) for model in (name, values.reference) if model]
        if len({(everlite.describe_bundle(m.path).vocabulary, *m.tokenizer.encode(text[:10_000])) for m in loaded}) > 1:
            raise everlite.Error("the reference has another tokenizer; compare exports of the same checkpoint")
        pieces, scores = _pieces(loaded[0], text, values), scoring.Scores()
        with tqdm(desc="Scoring", total=sum(map(len, pieces)), unit=" tokens", leave=False, disable=None) as progress:
            for piece in pieces:
                scoring.score(scores, loaded, piece, 0 if values.stream else len(piece) // 2, progress.update)
    report.record(scores.summary(), values.json)
