"""Measures MODEL's perplexity on a text, and with --reference its KL divergence from another model.

By default the first pieces of the text are each read from an empty cache, and the second half of each is scored, as
llama.cpp does. With --stream the text is one stream, evicting as it goes, and every token is scored.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from absl import flags
from tqdm import tqdm

import everlite
from everlite_cli import models, plot, report, scoring

USAGE = "MODEL [FILE]"

_DEFAULT_PIECES = 8


def define(values: flags.FlagValues) -> None:
    here: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("reference", None, "The model to compare with, such as MODEL:float32.", **here)
    keep = "--keep for the reference, which is MODEL itself unless --reference is given."
    flags.DEFINE_integer("reference_keep", None, keep, **here)
    flags.DEFINE_string("plot", None, "Draw loss against position into this .svg file.", **here)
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


def _label(model: everlite.Model, is_reference: bool) -> str:
    info = everlite.describe_bundle(model.path)
    label = f"{info.source.split('/')[-1]}, {info.options['weights']}, keep {model.keep}"
    return f"{label} (reference)" if is_reference else label


def run(values: flags.FlagValues, arguments: list[str]) -> None:
    name, *files = arguments
    if not files and sys.stdin.isatty():
        raise everlite.Error("there is no text to score; name a file, or pipe one in")
    picture = Path(values.plot) if values.plot else None
    if picture and (picture.suffix.lower() != ".svg" or not picture.parent.is_dir()):
        raise everlite.Error(f"--plot must name an .svg file in a folder that exists, not {picture}")
    text = everlite.read_text(files[0] if files and files != ["-"] else sys.stdin.buffer)
    with ExitStack() as stack:
        keep = values.keep if values.reference_keep is None else values.reference_keep
        loaded = [stack.enter_context(models.load(name, values))]
        if values.reference or values.reference_keep is not None:
            reference = values.reference or name
            same_checkpoint = models.split_weights(reference)[0] == models.split_weights(name)[0]
            revision = values.revision if same_checkpoint else None
            loaded.append(stack.enter_context(models.load(reference, values, keep=keep, revision=revision)))
        # Another exporter's file may add a start token of its own. Both models read the reference's ids.
        samples = [m.tokenizer.encode(text[:10_000], add_special_tokens=False) for m in loaded]
        if samples[0] != samples[-1] or len({everlite.describe_bundle(m.path).vocabulary for m in loaded}) > 1:
            raise everlite.Error("the reference has another tokenizer; compare exports of the same checkpoint")
        pieces, scores = _pieces(loaded[-1], text, values), scoring.Scores()
        with tqdm(desc="Scoring", total=sum(map(len, pieces)), unit=" tokens", leave=False, disable=None) as progress:
            for piece in pieces:
                scoring.score(scores, loaded, piece, 0 if values.stream else len(piece) // 2, progress.update)
    report.record(scores.summary(), values.json)
    if picture:
        losses = [scores.losses, scores.reference_losses]
        series = {_label(model, bool(i)): losses[i] for i, model in enumerate(loaded)}
        report.write_file(picture, plot.loss_by_position(scores.positions, series))
